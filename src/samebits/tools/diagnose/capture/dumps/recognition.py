"""Choosing how to read each file of a dump, without hiding a fault that looks like a form.

A layer that really writes its result transposed, or 128 too high, leaves the same file as a tool
that dumps it so. The layers after it tell the two apart, because they read what it really wrote.
For an input or a last output, the dump's other files show what the tool does.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from samebits.errors import InputError
from samebits.errors.advice import advice
from samebits.ir import Array, kind_of
from samebits.tools.diagnose.capture.dumps import forms
from samebits.tools.diagnose.capture.dumps.forms import FileReading
from samebits.tools.diagnose.capture.dumps.tensor import DumpedTensor
from samebits.tools.diagnose.graph import file_tensors
from samebits.tools.diagnose.graph.dequantized import dequantize, quantize
from samebits.tools.diagnose.graph.network import EditableNetwork
from samebits.tools.diagnose.measures import nrmse
from samebits.tools.diagnose.report.text import capitalized

# Errors are RMS, as a share of the expected values' spread. A wrong form gives about 1.4.
_FITS = 0.5
_CLOSE = 0.01  # errors below this are all as good
_MAX_TRIED = 6  # readings of one file that are run through the layers after it
_MAX_READERS, _MAX_SKIPPED = 2, 16
TELLING_LEVELS = 8  # a tensor with fewer distinct values may agree by chance
_GIVEN = 1 << 30  # the weight of the user's word, against that of one file


def _best(errors: Mapping[FileReading, float]) -> list[FileReading]:
    limit = min(2 * min(errors.values(), default=0) + _CLOSE, _FITS)
    return [reading for reading, error in errors.items() if error <= limit]


class Recognizer:
    def __init__(
        self,
        network: EditableNetwork,
        entries: list[DumpedTensor],
        feed: Mapping[str, Array],
        form: str,
    ):
        graph = network.graph
        self._entries, self._given = entries, forms.form_words(form)
        self._fed = {x: feed[name] for name, x in graph.inputs.items() if name in feed}
        self._stored = {state.value: state.initial for state in graph.states} | self._fed
        self._votes = Counter[object]()
        self.doubts: list[str] = []
        self._network = network
        self._holders = holders = {value: entry for entry in entries for value in entry.values}
        self._readers: dict[DumpedTensor, list[DumpedTensor]] = {entry: [] for entry in entries}
        for entry in entries:
            self._choose(entry, entry.chosen)
            if entry.values[0] in network.readers and entry.values[0].node:
                entry.source = network.subgraph(entry.values[0], holders.keys() - {*entry.values})
                for before in {holders[x] for x in entry.source.inputs if x in holders}:
                    self._readers[before].append(entry)

    def _choose(self, entry: DumpedTensor, reading: FileReading) -> None:
        entry.chosen, stored = reading, reading.stored()
        self._stored |= {value: file_tensors.as_value(stored, value) for value in entry.values}

    def expected(self, entry: DumpedTensor, skipped: Sequence[DumpedTensor] = ()) -> Array | None:
        """The tensor, as the layers before it compute it from the dump's other tensors."""
        if (source := entry.source) is None:
            return self._fed.get(entry.values[0])
        if skipped:
            known = {x for x, holder in self._holders.items() if holder not in (entry, *skipped)}
            source = self._network.subgraph(source.output, known)
        inputs = [dequantize(self._stored[x], x.type) for x in source.inputs]
        result = quantize(source.evaluate(inputs), source.output.type)
        return file_tensors.as_in_file(result, source.output)

    def _errors(
        self, entry: DumpedTensor, skipped: Sequence[DumpedTensor] = ()
    ) -> dict[FileReading, float]:
        expected = self.expected(entry, skipped)
        return {} if expected is None or not entry.samples else entry.errors(expected)

    def _error_after(self, entry: DumpedTensor, reading: FileReading) -> float:
        """How well this reading explains the next tensors, as those are read now."""
        self._choose(entry, reading)
        readers = self._readers[entry][:_MAX_READERS]
        return min(self._errors(x).get(x.chosen, np.inf) for x in readers)

    def _support(self, entry: DumpedTensor, reading: FileReading) -> int:
        """How many other files have this reading's layout or type."""
        votes = sum(self._votes[x] - (x in entry.votes) for x in entry.traits(reading))
        return votes + _GIVEN * sum(a == b for a, b in zip(reading.words, self._given))

    def _ranked(self, entry: DumpedTensor, readings: Sequence[FileReading]) -> list[FileReading]:
        return sorted(readings, key=lambda reading: -self._support(entry, reading))

    def _explaining(
        self,
        entry: DumpedTensor,
        readers: Sequence[DumpedTensor],
        skipped: Sequence[DumpedTensor] = (),
    ) -> list[FileReading]:
        """The readings from which the layers after it compute any reading of `readers`."""
        errors, before = dict[FileReading, float](), entry.chosen
        for _ in range(_MAX_TRIED * bool(readers)):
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

    def _accept(self, entry: DumpedTensor, fitting: list[FileReading]) -> None:
        self._votes.subtract(entry.votes)
        entry.fitting, entry.votes = fitting, set()
        # An input in the model's own form may be the user's file, and not the tool's.
        if entry.source or not any(x.is_plain for x in fitting):
            entry.votes = {trait for x in fitting for trait in entry.traits(x)}
        self._votes.update(entry.votes)
        self._choose(entry, self._ranked(entry, fitting or entry.readings)[0])

    def _fit(self, entry: DumpedTensor) -> list[FileReading]:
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
        return self._explaining(entry, *self._deciding_readers(entry))

    def _deciding_readers(
        self, entry: DumpedTensor
    ) -> tuple[list[DumpedTensor], list[DumpedTensor]]:
        """The next tensors that can tell a file's form, and those to skip on the way to them.

        A reshape or an activation function turns any form into the same one, so it tells nothing.
        """
        found, skipped, later = [], list[DumpedTensor](), list(self._readers[entry])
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
        if short := next(filter(self._is_cut_short, self._entries), None):
            raise InputError(
                f"{short.file} has {short.chosen.array.nbytes} of its tensor's "
                f"{short.tensor.nbytes} bytes, and seems to be cut short. "
                + advice("capture it again", "give the type that it holds with --dump-form")
            )
        for entry in reversed(self._entries):
            self._choose(entry, self._settle(entry))

    def _is_cut_short(self, entry: DumpedTensor) -> bool:
        """Whether a raw file only has the size of a narrower type, as half of a float32 one has."""
        if self._given[1] or not entry.is_narrow:
            return False
        if not isinstance(content := entry.file.content(), bytes):
            return False
        if entry.source and (expected := self.expected(entry)) is not None:
            start = np.frombuffer(content, expected.dtype, len(content) // expected.itemsize)
            return start.size > 1 and nrmse(expected.ravel()[: start.size], start) < _FITS
        # An input is doubted if no other file is narrow, and it does not explain the next ones.
        if any(x.source and x.is_narrow for x in self._entries) or not self._readers[entry]:
            return False
        return not self._explaining(entry, self._readers[entry])

    def _is_telling(self, entry: DumpedTensor, reading: FileReading) -> bool:
        """Whether its agreement is more than the chance that a few or saturated scores leave."""
        if entry.source and self._errors(entry)[reading] < _CLOSE:
            return True
        deciding = [entry] if entry.source else self._readers[entry]
        return any(len(np.unique(x.samples.get(x.chosen, ()))) >= TELLING_LEVELS for x in deciding)

    def _settle(self, entry: DumpedTensor) -> FileReading:
        """The reading that fits, unless what makes it fit is a fault of the device."""
        best = self._ranked(entry, entry.fitting or entry.readings)[0]
        width = best.array.itemsize, kind_of(best.array.dtype) == "f"
        rivals = [
            x for x in entry.readings if (x.array.itemsize, kind_of(x.array.dtype) == "f") == width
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
        question = _question(entry, best, usual)
        if self._is_telling(entry, best):
            raise InputError(question)
        self.doubts.append(capitalized(question))
        return usual


def _question(entry: DumpedTensor, best: FileReading, usual: FileReading) -> str:
    differing = [(a, b) for a, b in zip(best.words, usual.words) if a != b]
    form, other = (",".join(words) for words in zip(*differing or zip(best.words, usual.words)))
    return (
        f"two forms fit {entry.file}. As {form} it agrees with the model, and as {other} it shows "
        "a fault. No other file in the dump tells which the device's tools write. "
        + advice(f"pass --dump-form {form} or --dump-form {other}")
    )
