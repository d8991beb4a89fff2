"""A dump's tensors as the model stores them, with how exact they are and what form they had."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from samebits.inputs.files import default_shape
from samebits.ir import Array, Shape, TensorInfo, Value
from samebits.loader import Source
from samebits.runners.own import read_for
from samebits.tools.diagnose.capture.dumps import forms
from samebits.tools.diagnose.capture.dumps.files import RAW_SUFFIXES, Dump, DumpFile
from samebits.tools.diagnose.capture.dumps.forms import EXACT, HALF, DumpPrecision
from samebits.tools.diagnose.capture.dumps.recognition import Recognizer
from samebits.tools.diagnose.capture.dumps.tensor import LARGEST_HALF, DumpedTensor
from samebits.tools.diagnose.graph import file_tensors
from samebits.tools.diagnose.graph.input_mapping import tensor_type
from samebits.tools.diagnose.graph.layouts import with_channels_moved
from samebits.tools.diagnose.graph.network import EditableNetwork
from samebits.tools.diagnose.report.text import some_of


@dataclass(frozen=True)
class DumpContents:
    """The tensors as the model stores them, by name. `precision` has those that are not exact."""

    tensors: dict[str, Array]
    precision: dict[Value, DumpPrecision]
    notes: list[str]
    doubts: list[str]


def _entries(network: EditableNetwork, dump: Dump) -> Iterator[DumpedTensor]:
    graph = network.graph
    holders = file_tensors.labelled(graph)
    ends = {**graph.outputs, **graph.inputs}
    for name, file in dump.files.items():
        values = holders.get(name, [])
        if (end := ends.get(name)) is not None:
            values = sorted({end, *values}, key=lambda value: value.serial)
        if values:
            yield DumpedTensor(
                name, file, values, end.type if end else file_tensors.type_in_file(values[-1])
            )


def _holds_halves(floats: Sequence[tuple[Array, DumpPrecision]]) -> bool:
    """Whether the values were all float16 once, and have too many bits to be so by chance."""
    long = 0
    for values, precision in floats:
        finite = values[np.isfinite(values)]
        with np.errstate(over="ignore"):
            halves = finite.astype(np.float16)
        if np.any(
            abs(halves - finite) > 1.01 * precision.bound(finite) + abs(np.spacing(finite)) / 2
        ):
            return False
        long += int(np.count_nonzero(np.unique(halves).view(np.uint16) & 3))
    return long >= 4


def _notes(entries: Sequence[DumpedTensor]) -> Iterator[str]:
    groups: dict[str, list[str]] = {}
    for entry in entries:
        reading = entry.chosen
        is_plain = not entry.samples or any(
            x.layout == forms.PLAIN for x in entry.alike(reading) if x.array is reading.array
        )
        layout = "" if is_plain else str(reading.layout)
        number = "" if reading.number == forms.MODEL_TYPE else reading.number
        if number == "dequantised":
            number += " float16" * reading.precision.half
        elif number:
            number += f" for {entry.tensor.dtype}"
        for words in filter(None, (layout, number)):
            groups.setdefault(words, []).append(entry.name)
    for words, names in groups.items():
        which = some_of(names) if len(names) < 3 else f"{len(names)} of its {len(entries)} tensors"
        yield f"The dump was read as {words}, in {which}."


def read_dump(
    dump: Dump, network: EditableNetwork, feed: Mapping[str, Array], form: str | None
) -> DumpContents:
    """`feed` has the inputs that are known without the dump."""
    entries = sorted(_entries(network, dump), key=lambda entry: entry.values[0].serial)
    recognizer = Recognizer(network, entries, feed, form or "")
    recognizer.recognize()
    tensors = {entry.name: entry.chosen.stored() for entry in entries}
    precision = {entry.name: entry.chosen.precision for entry in entries}
    notes = list(_notes(entries))

    wide = [x.name for x in entries if x.source and x.tensor.dtype.numpy == np.float32]
    wide = [name for name in wide if not precision[name].half]
    if _holds_halves([(tensors[name], precision[name]) for name in wide]):
        precision |= {name: precision[name] + HALF for name in wide}
        notes.append("The dump's floats are all float16 values, so the device works in float16.")
    if any(x.half for x in precision.values()):
        notes.append("An error that float16 explains, in storage or in arithmetic, is no fault.")
    for entry in entries:
        if precision[entry.name].half and np.isinf(found := tensors[entry.name]).any():
            if (expected := recognizer.expected(entry)) is not None:
                expected = expected.reshape(found.shape)
                lost = np.isinf(found) & (np.sign(found) * expected > LARGEST_HALF)
                tensors[entry.name] = np.where(lost, expected, found)
                if lost.any():
                    notes.append(f"{entry.name} has values too large for float16.")
    used = {*feed, *tensors}
    if unused := [str(file) for name, file in dump.files.items() if name not in used]:
        notes.append(f"Only whole layers are compared, which leaves out {some_of(unused)}.")
    if dump.unmatched:
        notes.append(f"No tensor of the model goes with {some_of(dump.unmatched)}.")
    inexact = (entry for entry in entries if precision[entry.name] != EXACT)
    return DumpContents(
        tensors, {y: precision[x.name] for x in inexact for y in x.values}, notes, recognizer.doubts
    )


def read_inputs(
    dump: Dump,
    source: Source,
    wanted: Sequence[TensorInfo],
    frozen: Mapping[str, Array],
    form: str | None,
) -> tuple[dict[str, Array], list[str]]:
    """The dump's inputs, and any doubts about them. The model is read only if need be."""
    entries = []
    for info in wanted:
        file = dump.files[info.name]
        entries.append(DumpedTensor(info.name, file, (), tensor_type(info, _shape_in(file, info))))
    feed = {entry.name: entry.chosen.stored() for entry in entries}
    if all(entry.is_settled for entry in entries):
        return feed, []
    network = EditableNetwork(read_for(source.model, {**frozen, **feed}, frozen), source.profile)
    found = read_dump(dump, network, {}, form)
    return {name: found.tensors.get(name, x) for name, x in feed.items()}, found.doubts


def _shape_in(file: DumpFile, info: TensorInfo) -> Shape:
    """The input's shape, with its open sizes taken from its file."""
    if info.static_shape is not None:
        return info.static_shape
    content = file.content()
    if isinstance(content, np.ndarray) and content.ndim == len(info.shape or content.shape):
        for shape in (content.shape, *with_channels_moved(content.shape)):
            if all(isinstance(a, str) or a == b for a, b in zip(info.shape or (), shape)):
                return shape
    fixed = [size for size in info.shape or () if isinstance(size, int)]
    # A narrow type may have been written as a wider one, so its file's size says less.
    is_raw = file.path.suffix.lower() in RAW_SUFFIXES and info.dtype.itemsize >= 4
    if is_raw and info.shape and len(fixed) == len(info.shape) - 1 and all(fixed):
        count, rest = divmod(len(content), math.prod(fixed) * info.dtype.itemsize)
        if count and not rest:
            return tuple(size if isinstance(size, int) else count for size in info.shape)
    return default_shape(info)
