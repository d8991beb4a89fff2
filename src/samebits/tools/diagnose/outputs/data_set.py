"""Screening a data set of any size, and keeping the few samples that are worth diagnosing."""

from __future__ import annotations

import hashlib
import heapq
import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from samebits.errors import BackendError, CheckError
from samebits.inputs.accepted import check_given
from samebits.inputs.samples import Unreadable
from samebits.ir import Shape, kind_of
from samebits.progress import tracked
from samebits.runners import RunResult
from samebits.tools.diagnose.capture.inputs import InputSource, TestInput
from samebits.tools.diagnose.graph.input_mapping import shapes_of
from samebits.tools.diagnose.outputs.side_pair import PairedRun, SidePair
from samebits.tools.diagnose.report.text import some_of

WORST_SAMPLES = 3
_USUAL_SAMPLES = 13
_CHUNK_SAMPLES, _CHUNK_BYTES = 256, 16 << 20


def add_outputs(digest: hashlib._Hash, result: RunResult) -> None:
    """As `same_bits` does, this takes all NaNs for one value, and both zeros too."""
    for y in map(np.asarray, result.outputs):
        y = np.where(np.isnan(y), np.nan, y + 0) if kind_of(y.dtype) == "f" else y
        digest.update(repr(y.tolist()).encode() if y.dtype == object else y.tobytes())


def _shapes(test_input: TestInput) -> dict[str, Shape]:
    return shapes_of(test_input.feed)


def _chunks(test_inputs: Iterable[TestInput], most: int) -> Iterator[list[TestInput]]:
    for _, alike in itertools.groupby(test_inputs, _shapes):
        for first in alike:
            size = sum(np.asarray(x).nbytes for x in first.feed.values())
            yield [first, *itertools.islice(alike, min(most - 1, _CHUNK_BYTES // max(size, 1)))]  # noqa: B031


class DataScreening:
    """Runs every sample. A stateful model takes them as successive calls, `steps` at a time.

    Attributes:
        test_inputs: the worst samples and some usual ones, all of one shape.
        digest: of all of B's outputs.
    """

    def __init__(self, sides: SidePair, source: InputSource, steps: int):
        assert source.dataset is not None
        self._count = self._differing = 0
        self._worst: list[PairedRun] = []
        self.test_inputs: list[TestInput] = []
        self.digest = hashlib.sha256()
        self._unreadable, self._rejected = source.unreadable, list[Unreadable]()
        test_inputs = tracked("running the samples", source.data_inputs(), source.dataset.count)
        for chunk in _chunks(test_inputs, steps if sides.is_stateful else _CHUNK_SAMPLES):
            mapping = sides.mapping_for(chunk[0].feed)
            part = SidePair(sides.a, sides.b, mapping, sides.timeout * len(chunk))
            part.pairing = sides.pairing
            runs = part.run(chunk)
            if part.failures and len(valid := self._accepted(sides, chunk)) < len(chunk):
                runs = part.run(chunk := valid)
            if len(part.failures) == 2 and source.keeps_image_sizes:  # so the sides agree
                reason = part.failures[sides.a].message
                raise BackendError(f"neither side can run {chunk[0].name}: {reason}")
            if part.failures:
                self.test_inputs = chunk
                return
            sides.pairing = part.pairing
            self._add(runs, sides)
        if not self._count:
            raise self._rejected[0].no_sample_error()

    def _accepted(self, sides: SidePair, chunk: list[TestInput]) -> list[TestInput]:
        """The samples that the model's checks take, so that no runner is blamed for the others."""
        network, valid = sides.a.network, []
        for test_input in chunk:
            try:
                if network and all(
                    x.shape == test_input.feed[k].shape for k, x in network.graph.inputs.items()
                ):
                    check_given(network.checked, network.profile, test_input.feed)
                valid.append(test_input)
            except CheckError as error:
                self._rejected.append(Unreadable(0, test_input.name, error.finding))
        return valid

    def _add(self, runs: list[PairedRun], sides: SidePair) -> None:
        for run in runs:
            self._count += 1
            self._differing += not run.is_equal
            add_outputs(self.digest, run.test_input.results[sides.b])
        self._worst = heapq.nlargest(WORST_SAMPLES, self._worst + runs, key=lambda x: x.badness)
        if self._worst and self._worst[0] in runs:
            spread = runs[:: 1 if sides.is_stateful else max(len(runs) // _USUAL_SAMPLES, 1)]
            self.test_inputs = [x.test_input for x in spread]
        if self._worst and not sides.is_stateful:
            worst = [
                x.test_input
                for x in self._worst
                if _shapes(x.test_input) == _shapes(self.test_inputs[0])
            ]
            kept = list(dict.fromkeys([*worst, *self.test_inputs]))
            self.test_inputs = kept[: WORST_SAMPLES + _USUAL_SAMPLES]

    @property
    def notes(self) -> Iterator[str]:
        text = f"The outputs differ on {self._differing} of {self._count} samples."
        worst = ", ".join(x.test_input.name for x in self._worst if not x.is_equal)
        yield f"{text} The worst are {worst}." if worst else text
        if unused := [*self._unreadable.values(), *self._rejected]:
            names = some_of([x.name for x in unused])
            yield f"These samples could not be used: {names}. In the first, {unused[0].reason}"
