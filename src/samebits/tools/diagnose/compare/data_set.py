"""Screening a data set of any size, and keeping the few samples that are worth diagnosing."""

from __future__ import annotations

import hashlib
import heapq
import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from samebits.errors import CheckError
from samebits.inputs.accepted import check_given
from samebits.inputs.samples import Unreadable
from samebits.ir import kind_of
from samebits.progress import tracked
from samebits.runners import RunResult
from samebits.tools.diagnose.capture.inputs import Probe, TestInput
from samebits.tools.diagnose.compare.screening import Screen, Trial
from samebits.tools.diagnose.graph.input_mapping import refitted
from samebits.tools.diagnose.report.text import some_of

WORST_SAMPLES = 3
_USUAL_SAMPLES = 13
_CHUNK_SAMPLES, _CHUNK_BYTES = 256, 16 << 20


def add_outputs(digest: hashlib._Hash, result: RunResult) -> None:
    """As `same_bits` does, this takes all NaNs for one value, and both zeros too."""
    for y in map(np.asarray, result.outputs):
        y = np.where(np.isnan(y), np.nan, y + 0) if kind_of(y.dtype) == "f" else y
        digest.update(repr(y.tolist()).encode() if y.dtype == object else y.tobytes())


def _shapes(probe: Probe) -> list[tuple[int, ...]]:
    return [np.shape(x) for x in probe.feed.values()]


def _chunks(probes: Iterable[Probe], most: int) -> Iterator[list[Probe]]:
    for _, alike in itertools.groupby(probes, _shapes):
        for first in alike:
            size = sum(np.asarray(x).nbytes for x in first.feed.values())
            yield [first, *itertools.islice(alike, min(most - 1, _CHUNK_BYTES // max(size, 1)))]  # noqa: B031


class DataScreening:
    """Runs every sample. A stateful model takes them as successive calls, `steps` at a time.

    Attributes:
        probes: the worst samples and some usual ones, all of one shape.
        digest: of all of B's outputs.
    """

    def __init__(self, screen: Screen, test_input: TestInput, steps: int):
        assert test_input.dataset is not None
        self._count = self._differing = 0
        self._worst: list[Trial] = []
        self.probes: list[Probe] = []
        self.digest = hashlib.sha256()
        self._unreadable, self._rejected = test_input.unreadable, list[Unreadable]()
        probes = tracked("running the samples", test_input.data_probes(), test_input.dataset.count)
        for chunk in _chunks(probes, steps if screen.is_stateful else _CHUNK_SAMPLES):
            mapping = screen.mapping and refitted(
                screen.mapping, screen.b.spec.interface, chunk[0].feed
            )
            part = Screen(screen.a, screen.b, mapping, screen.timeout * len(chunk))
            part.pairing = screen.pairing
            trials = part.run(chunk)
            if part.failures and len(valid := self._accepted(screen, chunk)) < len(chunk):
                trials = part.run(chunk := valid)
            if part.failures:
                self.probes = chunk
                return
            screen.pairing = part.pairing
            self._add(trials, screen)
        if not self._count:
            raise self._rejected[0].no_sample_error()

    def _accepted(self, screen: Screen, chunk: list[Probe]) -> list[Probe]:
        """The samples that the model's checks take, so that no runner is blamed for the others."""
        network, valid = screen.a.network, []
        for probe in chunk:
            try:
                if network and all(
                    x.shape == probe.feed[k].shape for k, x in network.graph.inputs.items()
                ):
                    check_given(network.checked, network.profile, probe.feed)
                valid.append(probe)
            except CheckError as error:
                self._rejected.append(Unreadable(0, probe.name, error.finding))
        return valid

    def _add(self, trials: list[Trial], screen: Screen) -> None:
        for trial in trials:
            self._count += 1
            self._differing += not trial.is_equal
            add_outputs(self.digest, trial.probe.results[screen.b])
        self._worst = heapq.nlargest(WORST_SAMPLES, self._worst + trials, key=lambda x: x.badness)
        if self._worst and self._worst[0] in trials:
            spread = trials[:: 1 if screen.is_stateful else max(len(trials) // _USUAL_SAMPLES, 1)]
            self.probes = [x.probe for x in spread]
        if self._worst and not screen.is_stateful:
            worst = [x.probe for x in self._worst if _shapes(x.probe) == _shapes(self.probes[0])]
            self.probes = list(dict.fromkeys([*worst, *self.probes]))[
                : WORST_SAMPLES + _USUAL_SAMPLES
            ]

    @property
    def notes(self) -> Iterator[str]:
        text = f"The outputs differ on {self._differing} of {self._count} samples."
        worst = ", ".join(x.probe.name for x in self._worst if not x.is_equal)
        yield text + f" The worst are {worst}." * bool(worst)
        if unused := [*self._unreadable.values(), *self._rejected]:
            names = some_of([x.name for x in unused])
            yield f"These samples could not be used: {names}. In the first, {unused[0].reason}"
