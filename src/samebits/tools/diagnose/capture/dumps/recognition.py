"""Choosing how to read each file of a dump, without hiding a fault that looks like a form.

A layer that really writes its result transposed, or 128 too high, leaves the same file as a tool
that dumps it so. The layers after it tell the two apart, because they read what it really wrote.
For an input or a last output, the dump's other files show what the tool does.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from samebits.errors import InputError
from samebits.errors.advice import advice
from samebits.inputs.files import default_shape
from samebits.ir import Array, Shape, TensorInfo, TensorType, Value
from samebits.loader import Source
from samebits.runners.own import read_for
from samebits.tools.diagnose.capture.dumps import forms
from samebits.tools.diagnose.capture.dumps.files import Dump, DumpFile
from samebits.tools.diagnose.capture.dumps.forms import EXACT, HALF, Precision, Reading
from samebits.tools.diagnose.graph import file_tensors
from samebits.tools.diagnose.graph.dequantized import dequantize, quantize, rms
from samebits.tools.diagnose.graph.input_mapping import tensor_type
from samebits.tools.diagnose.graph.network import EditableNetwork
from samebits.tools.diagnose.graph.subgraphs import Subgraph
from samebits.tools.diagnose.report.text import some_of

_SAMPLES = 1024
# Errors are RMS, as a share of the expected values' spread. A wrong form gives about 1.4.
_FITS = 0.5
_CLOSE = 0.01  # errors below this are all as good
_MAX_TRIALS = 6  # readings of one file that are run through the layers after it
_MAX_READERS, _MAX_SKIPPED = 2, 16
_TELLING_LEVELS = 8  # distinct values
_LARGEST_HALF = float(np.finfo(np.float16).max)
_GIVEN = 1 << 30  # the weight of the user's word, against that of one file


@dataclass(frozen=True)
class DumpedTensors:
    """The tensors as the model stores them, by name. `precision` has those that are not exact."""

    tensors: dict[str, Array]
    precision: dict[Value, Precision]
    notes: list[str]
    doubts: list[str]


@dataclass(eq=False)
class _Entry:
    """A file, and the values that hold its tensor. `fitting` are its readings that agree."""

    name: str
    file: DumpFile
    values: Sequence[Value]
    tensor: TensorType
    source: Subgraph | None = None
    fitting: list[Reading] = field(default_factory=list)
    votes: set[object] = field(default_factory=set)  # the traits of those, for the other files

    def __post_init__(self) -> None:
        self.readings = forms.readings(self.file, self.tensor)
        self.chosen = self.readings[0]
        size, generator = self.tensor.size, np.random.default_rng(0)
        positions = generator.integers(size, size=_SAMPLES) if size > _SAMPLES else np.arange(size)
        self.positions = positions
        self.samples = {x: x.stored(positions) for x in self.readings} if size else {}

    def alike(self, reading: Reading) -> list[Reading]:
        sample = self.samples[reading].tobytes()
        return [x for x in self.readings if self.samples[x].tobytes() == sample]

    @property
    def is_settled(self) -> bool:
        """Whether there is nothing to choose."""
        return not self.samples or len(self.alike(self.chosen)) == len(self.readings)

    def errors(self, expected: Array) -> dict[Reading, float]:
        wanted = _bounded(expected.flat[self.positions])
        spread = float(wanted.std()) or rms(wanted) or 1
        return {x: rms(_bounded(found) - wanted) / spread for x, found in self.samples.items()}

    def traits(self, reading: Reading) -> tuple[object, object]:
        return reading.layout, (self.tensor.dtype, reading.number)


def _bounded(values: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return np.clip(np.nan_to_num(values.astype(np.float64)), -_LARGEST_HALF, _LARGEST_HALF)


def _best(errors: Mapping[Reading, float]) -> list[Reading]:
    limit = min(2 * min(errors.values(), default=0) + _CLOSE, _FITS)
    return [reading for reading, error in errors.items() if error <= limit]


class _Recognizer:
    def __init__(
        self, network: EditableNetwork, entries: list[_Entry], feed: Mapping[str, Array], form: str
    ):
        graph = network.graph
        self._entries, self._given = entries, forms.form_words(form)
        self._fed = {x: feed[name] for name, x in graph.inputs.items() if name in feed}
        self._stored = {state.value: state.initial for state in graph.states} | self._fed
        self._votes = Counter[object]()
        self.doubts: list[str] = []
        self._network = network
        self._holders = holders = {value: entry for entry in entries for value in entry.values}
        self._readers: dict[_Entry, list[_Entry]] = {entry: [] for entry in entries}
        for entry in entries:
            self._choose(entry, entry.chosen)
            if entry.values[0] in network.readers and entry.values[0].node:
                entry.source = network.subgraph(entry.values[0], holders.keys() - {*entry.values})
                for before in {holders[x] for x in entry.source.inputs if x in holders}:
                    self._readers[before].append(entry)

    def _choose(self, entry: _Entry, reading: Reading) -> None:
        entry.chosen, stored = reading, reading.stored()
        self._stored |= {value: file_tensors.as_value(stored, value) for value in entry.values}

    def expected(self, entry: _Entry, skipped: Sequence[_Entry] = ()) -> Array | None:
        """The tensor, as the layers before it compute it from the dump's other tensors."""
        if (source := entry.source) is None:
            return self._fed.get(entry.values[0])
        if skipped:
            known = {x for x, holder in self._holders.items() if holder not in (entry, *skipped)}
            source = self._network.subgraph(source.output, known)
        inputs = [dequantize(self._stored[x], x.type) for x in source.inputs]
        result = quantize(source.evaluate(inputs), source.output.type)
        return file_tensors.as_in_file(result, source.output)

    def _errors(self, entry: _Entry, skipped: Sequence[_Entry] = ()) -> dict[Reading, float]:
        expected = self.expected(entry, skipped)
        return {} if expected is None or not entry.samples else entry.errors(expected)

    def _error_after(self, entry: _Entry, reading: Reading) -> float:
        """How well this reading explains the next tensors, as those are read now."""
        self._choose(entry, reading)
        readers = self._readers[entry][:_MAX_READERS]
        return min(self._errors(x).get(x.chosen, np.inf) for x in readers)

    def _support(self, entry: _Entry, reading: Reading) -> int:
        """How many other files have this reading's layout or type."""
        votes = sum(self._votes[x] - (x in entry.votes) for x in entry.traits(reading))
        return votes + _GIVEN * sum(a == b for a, b in zip(reading.words, self._given))

    def _ranked(self, entry: _Entry, readings: Sequence[Reading]) -> list[Reading]:
        return sorted(readings, key=lambda reading: -self._support(entry, reading))

    def _explaining(
        self, entry: _Entry, readers: Sequence[_Entry], skipped: Sequence[_Entry] = ()
    ) -> list[Reading]:
        """The readings from which the layers after it compute any reading of `readers`."""
        errors, before = dict[Reading, float](), entry.chosen
        for _ in range(_MAX_TRIALS * bool(readers)):
            untried = self._ranked(entry, [x for x in entry.readings if x not in errors])
            if not untried or min(errors.values(), default=1) < _CLOSE:
                break
            # The model's own form is tried early, however few of the other files have it.
            self._choose(entry, next((x for x in untried if x.is_plain and errors), untried[0]))
            found = (x for reader in readers for x in self._errors(reader, skipped).values())
            errors |= dict.fromkeys(entry.alike(entry.chosen), min(found, default=np.inf))
        self._choose(entry, before)
        best = _best(errors)
        return [x for x in entry.readings if x in best]

    def _accept(self, entry: _Entry, fitting: list[Reading]) -> None:
        self._votes.subtract(entry.votes)
        entry.fitting, entry.votes = fitting, set()
        # An input in the model's own form may be the user's file, and not the tool's.
        if entry.source or not any(x.is_plain for x in fitting):
            entry.votes = {trait for x in fitting for trait in entry.traits(x)}
        self._votes.update(entry.votes)
        self._choose(entry, self._ranked(entry, fitting or entry.readings)[0])

    def _fit(self, entry: _Entry) -> list[Reading]:
        """The readings that agree with the layers before it or, failing that, with those after."""
        if entry.is_settled:
            return entry.readings
        if fitting := _best(self._errors(entry)):
            return fitting
        # An earlier file may have agreed only because its form undid a fault.
        for earlier in (x for x in self._entries if entry in self._readers[x]):
            if earlier.source and earlier.fitting and not earlier.chosen.is_plain:
                revised = self._explaining(earlier, [entry])
                needed = self._support(earlier, earlier.chosen)
                if any(self._support(earlier, x) >= needed for x in revised):
                    self._accept(earlier, revised)
                    return _best(self._errors(entry))
        return self._explaining(entry, *self._witnesses(entry))

    def _witnesses(self, entry: _Entry) -> tuple[list[_Entry], list[_Entry]]:
        """The next tensors that can tell a file's form, and those to skip on the way to them.

        A reshape or an activation function turns any form into the same one, so it tells nothing.
        """
        found, skipped, later = [], list[_Entry](), list(self._readers[entry])
        for reader in later:
            if reader.source and any(node.is_linear for node in reader.source.nodes):
                found.append(reader)
            elif len(skipped) < _MAX_SKIPPED:
                skipped.append(reader)
                later += [x for x in self._readers[reader] if x not in later]
        return (found[:_MAX_READERS], skipped) if found else (later[:_MAX_READERS], [])

    def recognize(self) -> None:
        for entry in self._entries:
            self._accept(entry, self._fit(entry))
        for entry in reversed(self._entries):
            self._choose(entry, self._settle(entry))

    def _is_telling(self, entry: _Entry, reading: Reading) -> bool:
        """Whether its agreement is more than the chance that a few or saturated scores leave."""
        if entry.source and self._errors(entry)[reading] < _CLOSE:
            return True
        witnesses = [entry] if entry.source else self._readers[entry]
        return any(
            len(np.unique(x.samples.get(x.chosen, ()))) >= _TELLING_LEVELS for x in witnesses
        )

    def _settle(self, entry: _Entry) -> Reading:
        """The reading that fits, unless what makes it fit is a fault of the device."""
        best = self._ranked(entry, entry.fitting or entry.readings)[0]
        width = best.array.itemsize, best.array.dtype.kind == "f"
        rivals = [
            x for x in entry.readings if (x.array.itemsize, x.array.dtype.kind == "f") == width
        ]
        usual = self._ranked(entry, rivals)[0]
        if not entry.fitting or usual in entry.fitting:
            return best
        if entry.source and self._readers[entry]:
            errors = [self._error_after(entry, x) for x in (best, usual)]
            return usual if 2 * errors[1] + _CLOSE < errors[0] else best
        if not all(x.could_undo_a_fault(usual) for x in entry.fitting):
            return best
        if lead := self._support(entry, best) - self._support(entry, usual):
            return best if lead > 0 else usual
        if self._is_telling(entry, best):
            raise InputError(_question(entry, best, usual))
        question = _question(entry, best, usual)
        self.doubts.append(question[0].upper() + question[1:])
        return usual


def _question(entry: _Entry, best: Reading, usual: Reading) -> str:
    differing = [(a, b) for a, b in zip(best.words, usual.words) if a != b]
    form, other = (",".join(words) for words in zip(*differing or zip(best.words, usual.words)))
    return (
        f"two forms fit {entry.file}. As {form} it agrees with the model, and as {other} it shows "
        "a fault. No other file in the dump tells which the device's tools write. "
        + advice(f"pass --dump-form {form} or --dump-form {other}")
    )


def _entries(network: EditableNetwork, dump: Dump) -> Iterator[_Entry]:
    graph = network.graph
    holders = file_tensors.labelled(graph)
    ends = {**graph.outputs, **graph.inputs}
    for name, file in dump.files.items():
        values = holders.get(name, [])
        if (end := ends.get(name)) is not None:
            values = sorted({end, *values}, key=lambda value: value.serial)
        if values:
            yield _Entry(
                name, file, values, end.type if end else file_tensors.type_in_file(values[-1])
            )


def _holds_halves(floats: Sequence[tuple[Array, Precision]]) -> bool:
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


def _notes(entries: Sequence[_Entry]) -> Iterator[str]:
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
) -> DumpedTensors:
    """`feed` has the inputs that are known without the dump."""
    entries = sorted(_entries(network, dump), key=lambda entry: entry.values[0].serial)
    recognizer = _Recognizer(network, entries, feed, form or "")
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
                lost = np.isinf(found) & (np.sign(found) * expected > _LARGEST_HALF)
                tensors[entry.name] = np.where(lost, expected, found)
                notes += [f"{entry.name} has values too large for float16."] * bool(lost.any())
    used = {*feed, *tensors}
    if unused := [str(file) for name, file in dump.files.items() if name not in used]:
        notes.append(f"Only whole layers are compared, which leaves out {some_of(unused)}.")
    if dump.unmatched:
        notes.append(f"No tensor of the model goes with {some_of(dump.unmatched)}.")
    inexact = (entry for entry in entries if precision[entry.name] != EXACT)
    return DumpedTensors(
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
        content = (file := dump.files[info.name]).content()
        is_shaped = isinstance(content, np.ndarray) and info.static_shape is None
        if is_shaped and np.ndim(content) == len(info.shape or np.shape(content)):
            shape = _filled(info, np.shape(content))
        else:
            shape = default_shape(info)
        entries.append(_Entry(info.name, file, (), tensor_type(info, shape)))
    feed = {entry.name: entry.chosen.stored() for entry in entries}
    if all(entry.is_settled for entry in entries):
        return feed, []
    network = EditableNetwork(read_for(source.model, {**frozen, **feed}, frozen), source.profile)
    found = read_dump(dump, network, {}, form)
    return {name: found.tensors.get(name, x) for name, x in feed.items()}, found.doubts


def _filled(info: TensorInfo, sizes: Shape) -> Shape:
    """The input's shape, with its open sizes from an array that may have its channels moved."""
    declared = info.shape or sizes
    batch, rest = sizes[:1], sizes[1:]
    for shape in (sizes, (*batch, *rest[1:], *rest[:1]), (*batch, *rest[-1:], *rest[:-1])):
        if all(isinstance(a, str) or a == b for a, b in zip(declared, shape)):
            return shape
    return default_shape(info)
