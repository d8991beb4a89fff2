"""Cutting a few layers out of a file, for `--repro` or to run them alone."""

from __future__ import annotations

import hashlib
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from samebits.content import Content
from samebits.errors import SamebitsError, UnsupportedError, support
from samebits.files import check_not_an_input, write_into
from samebits.formats.model import fits_one_message
from samebits.inputs.files import npz_bytes
from samebits.ir import Array, Value
from samebits.runners import Job, RunFailure, execute
from samebits.tools.diagnose.capture.sides import Feed, ModelRun
from samebits.tools.diagnose.compare.findings import LocatedFault
from samebits.tools.diagnose.graph.dequantized import dequantize, quantize
from samebits.tools.diagnose.graph.file_tensors import as_value
from samebits.tools.diagnose.graph.subgraphs import Subgraph

_INPUT = "input.npz"
_MARK = b"samebits repro of"  # that archive's comment is this, and then the models' hashes


def _in_file(side: ModelRun, value: Value, stored: Array) -> tuple[str, Array]:
    """The name and the contents of the file's tensor that `value` holds."""
    support(value.label, "cutting out a layer whose input or output has no name in the file")
    assert value.label is not None
    tensor = stored.transpose(value.label.perm) if value.label.perm else stored
    known = side.shapes.get(value.label.name, ())
    return value.label.name, tensor.reshape(known) if len(known) > 1 else tensor


def _cut(side: ModelRun, subgraph: Subgraph, arrays: Sequence[Array]) -> tuple[Content, Feed]:
    """The subgraph as a model in the side's own format, and its inputs by name."""
    source, trace = side.spec.source, side.traces[0]
    states = {state.value for state in trace.network.graph.states}
    inputs = dict(
        _in_file(side, value, quantize(x, value.type))
        for value, x in zip(subgraph.inputs, arrays)
        if value not in states
    )
    output = subgraph.output
    while output.label is None and (readers := trace.network.readers.get(output)):
        output = readers[0].output
    outputs = dict([_in_file(side, output, np.empty(output.shape, output.dtype.numpy))])
    return source.model.extract(inputs, outputs), inputs


def rerun(side: ModelRun, subgraph: Subgraph, arrays: Sequence[Array]) -> Array | None:
    """Runs the subgraph alone under the side's own runner. None if that cannot be done."""
    if side.spec.runner is None or subgraph.output.label is None:
        return None
    try:
        content, inputs = _cut(side, subgraph, arrays)
    except SamebitsError:
        return None
    job = Job(content, numerics=side.spec.source.numerics, floats=side.spec.source.floats)
    outcome = execute(side.spec.runner, job, [inputs])
    if isinstance(outcome, RunFailure):
        return None
    return dequantize(as_value(outcome[0].outputs[0], subgraph.output), subgraph.output.type)


def write(
    sides: Sequence[ModelRun], fault: LocatedFault, folder: Path, sources: Sequence[Path]
) -> list[Path]:
    """Writes both sides of a faulty layer as models, and A's input. Never replaces `sources`."""
    pair, replay = fault.pair, fault.replay
    halves = list(zip("ab", sides, (pair.a, pair.b)))
    arrays = {x: side.traces[0].dequantized(x) for _, side, half in halves for x in half.inputs}
    if replay.subgraph.inputs == (pair.a, pair.b)[fault.side].inputs:
        arrays |= dict(zip(replay.subgraph.inputs, replay.inputs))
    for link in pair.inputs if fault.side else ():
        assert link.layout is not None
        if link.b in arrays:
            arrays[link.a] = link.layout.inverse(arrays[link.b])
    models = {}
    try:
        for letter, side, subgraph in reversed(halves):  # A is last, so `inputs` are A's
            content, inputs = _cut(side, subgraph, [arrays[x] for x in subgraph.inputs])
            support(fits_one_message(len(content)), "a layer with 2 GB of weights")
            models[f"{letter}.{side.spec.source.model.format}"] = content
    except UnsupportedError as error:
        raise UnsupportedError(f"--repro does not support {error}.") from None
    comment = b" ".join([_MARK, *map(_digest, models.values())])
    files = dict(sorted(models.items())) | {_INPUT: npz_bytes(inputs, comment)}
    for name in files:
        check_not_an_input(folder / name, sources)
    write_into(folder, files, _earlier_files(folder))
    return [folder / name for name in files]


def _earlier_files(folder: Path) -> set[str]:
    """The files in `folder` that an earlier repro wrote and nobody has changed since."""
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(folder / _INPUT) as archive:
        if archive.comment.startswith(_MARK):
            models = folder.glob("[ab].*")
            return {_INPUT, *(x.name for x in models if _digest(x.read_bytes()) in archive.comment)}
    return set()


def _digest(content: Content) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()
