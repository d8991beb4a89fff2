"""The `auto` back end: whichever of `cpu` and `gpu` is faster. Their bits are the same."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence

from samebits.backends.cpu import CpuExecutable
from samebits.backends.executable import Executable, Recipe
from samebits.backends.gpu import GpuExecutable
from samebits.errors import BackendError
from samebits.ir import Array
from samebits.progress import activity

log = logging.getLogger("samebits")

_TIMED_RUNS = 4  # runs of each; the fastest counts, so a slow first one does no harm


class AutoExecutable(Executable):
    """The first run measures both, on its inputs, and drops the slower."""

    def __init__(self, recipe: Recipe, threads: int = 1):
        self.candidates: dict[str, Executable] = {"cpu": CpuExecutable(recipe, threads)}
        self.signature = self.candidates["cpu"].signature
        try:
            self.candidates["gpu"] = GpuExecutable(recipe, threads)
        except BackendError as error:
            log.info("auto uses cpu, since %s", error)

    @activity("timing the CPU against the GPU")
    def _keep_the_fastest(self, inputs: Sequence[Array]) -> None:
        best, state = dict.fromkeys(self.candidates, float("inf")), self.get_state()
        try:
            for _ in range(_TIMED_RUNS):
                for name, candidate in self.candidates.items():
                    candidate.set_state(state)  # the state after a timed run might fail a check
                    start = time.perf_counter()
                    candidate.run(inputs)
                    best[name] = min(best[name], time.perf_counter() - start)
        except BackendError as error:
            log.info("auto uses cpu, since %s", error)
            best["gpu"] = float("inf")
        finally:
            self.set_state(state)
        winner = min(best, key=best.__getitem__)
        found = ", ".join(f"{name} takes {seconds * 1e3:.3g} ms" for name, seconds in best.items())
        log.info("auto uses %s: %s", winner, found)
        self.candidates = {winner: self.candidates[winner]}

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        if len(self.candidates) > 1:
            self._keep_the_fastest(inputs)
        (chosen,) = self.candidates.values()
        return chosen.run(inputs)

    def reset(self) -> None:
        for candidate in self.candidates.values():
            candidate.reset()

    def get_state(self) -> list[Array]:
        return next(iter(self.candidates.values())).get_state()

    def set_state(self, state: Sequence[Array]) -> None:
        for candidate in self.candidates.values():
            candidate.set_state(state)
