"""The `instrument` function: a model with inner tensors as outputs, which any runtime can dump."""

from __future__ import annotations

import difflib
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from samebits.errors import InputError, UnsupportedError
from samebits.errors.advice import advice
from samebits.files import StrPath, check_not_an_input, write_file
from samebits.formats.model import AddedOutputs, Model
from samebits.loader import ModelSource, Source
from samebits.progress import Progress
from samebits.tools.diagnose.capture.sizes import SizedModel
from samebits.tools.diagnose.capture.spread import capturable, spread
from samebits.tools.diagnose.graph.network import EditableNetwork
from samebits.tools.public import public_function
from samebits.tools.reports import Block, Report, counted, json_object


@dataclass(frozen=True)
class InstrumentationReport(Report):
    """The tensors that were `added` to the outputs of the file at `path`, from position `first`."""

    path: Path
    added: list[str]
    first: int

    def to_json(self) -> dict[str, Any]:
        return json_object(written=self.path, added=self.added)

    def lines(self) -> Iterator[Block]:
        yield f"Wrote {self.path}, with {counted(len(self.added), 'more output')}."
        for position, name in enumerate(self.added, self.first):
            yield f"  output {position}: {name}"
        yield "\nRun it on the device, save its inputs and outputs in a folder, and then:"
        yield f"  samebits diff {shlex.quote(f'{self.path}@dump:FOLDER')}"


@public_function("instrumenting")
def instrument(
    model: ModelSource | Source,
    output: StrPath,
    *,
    tensors: Sequence[str] = (),
    shapes: Mapping[str, Sequence[int]] | None = None,
    constants: Mapping[str, ArrayLike] | None = None,
    signature: str | None = None,
    progress: Progress | None = None,
) -> InstrumentationReport:
    """Write a copy of a model that has inner tensors as further outputs.

    Args:
        tensors: names in the model's file. By default, some that are spread over the whole graph.
        shapes, constants: as for `Session`, where the model cannot be read without them. They do
            not change the copy.
        signature: the TFLite signature to add them to, which becomes the first graph of the copy.
        progress: called as `progress(activity, done, total)` while the work goes on.
    """
    source = Source.of(model).with_signature_first(signature)
    file = source.model
    check_not_an_input(output, source.files)
    if not file.can_add_outputs:
        command = shlex.join(["samebits", "convert", str(source.path or "MODEL"), "-o", "m.onnx"])
        raise UnsupportedError(
            f"outputs can be added to ONNX and TFLite files, and this is {file.format}. Instrument "
            f"the file that the device runs. `{command}` writes one, and so does m.tflite."
        )
    if (suffix := Path(output).suffix.lower()[1:]) in {"onnx", "tflite", "tosa"} - {file.format}:
        raise InputError(f"the copy is {file.format}, and not {suffix}. Name it *.{file.format}.")
    sized = SizedModel.of(file, shapes, constants)
    if tensors:
        names = _named(file, [tensors] if isinstance(tensors, str) else tensors)
    else:
        names = _spread_over(source, sized)
    ends = {info.name for info in (*file.inputs, *file.outputs)}
    added = [name for name in dict.fromkeys(names) if name not in ends]
    request = AddedOutputs(added, Path(output).parent, sized.shapes, sized.frozen)
    write_file(output, file.with_added_outputs(request))
    return InstrumentationReport(Path(output), added, len(file.outputs))


def _named(model: Model, tensors: Sequence[str]) -> list[str]:
    """`#12` is the tensor at that index, which serves where a name cannot be typed."""
    names = model.tensor_names(None)
    spellings = {f"#{at}": name for at, name in enumerate(names)} | dict(model.aliases)
    spellings |= {name: name for name in names if name}
    for given in tensors:
        if given not in spellings:
            close = " or ".join(map(repr, difflib.get_close_matches(given, names, 2)))
            step = f"Did you mean {close}?" if close else advice("leave out --tensor")
            raise InputError(f"{model.name} computes no tensor called {given!r}. {step}")
    return [spellings[given] for given in tensors]


def _spread_over(source: Source, sized: SizedModel) -> list[str]:
    try:
        graph = sized.read()
    except UnsupportedError as error:
        raise UnsupportedError(
            f"samebits cannot choose the tensors of a model that it cannot read. "
            f"{advice('name them with --tensor')}\n{error}"
        ) from None
    network = EditableNetwork(graph, source.profile)
    names = capturable(network, {*source.model.tensor_names(graph)} - {*graph.inputs})
    seen = {*network.graph.outputs.values(), *(x for x in names if names[x] in graph.outputs)}
    return [names[x] for x in spread(network, [x for x in names if x not in seen], seen)]
