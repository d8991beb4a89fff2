"""The `auto` back end: whichever of `cpu` and `gpu` is faster. Their bits are the same."""

from __future__ import annotations

import logging
import math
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
    """The first run measures both on its inputs. With fixed sizes, the slower is then dropped.

    A GPU may lose on small inputs and win on large ones. So where sizes vary, both stay, and each
    class of sizes is measured once.
    """

    def __init__(self, recipe: Recipe, threads: int = 1):
        self._candidates: dict[str, Executable] = {"cpu": CpuExecutable(recipe, threads)}
        self._current = self._candidates["cpu"]  # the one that holds the state
        self._note_sizes(recipe.symbols.hints if recipe.symbols else None)
        self._winners: dict[int, str] = {}
        try:
            self._candidates["gpu"] = GpuExecutable(recipe, threads)
        except BackendError as error:
            log.info("auto uses cpu, since %s", error)

    def _note_sizes(self, sizes: Sequence[int] | None) -> None:
        """Record the sizes that `cpu` is bound to. Each class spans a factor of 4 in elements."""
        self.signature, self._sizes = self._candidates["cpu"].signature, sizes
        elements = sum(math.prod(x.static_shape or ()) for x in self.signature.inputs)
        self._size_class = elements.bit_length() // 2

    def bind(self, sizes: Sequence[int]) -> str | None:
        if (before := self._sizes) is None:
            return None
        cpu, gpu = self._candidates["cpu"], self._candidates.get("gpu")
        if assumed := cpu.bind(sizes):
            return assumed
        self._note_sizes(sizes)
        try:
            if gpu and self._winners.get(self._size_class) != "cpu":
                assumed = gpu.bind(sizes)
        except BackendError as error:
            log.info("auto uses cpu, since %s", error)
            self._winners[self._size_class] = "cpu"
        if assumed:
            cpu.bind(before)
            self._note_sizes(before)
        return assumed

    @activity("timing the CPU against the GPU")
    def _fastest(self, inputs: Sequence[Array]) -> str:
        best, state = dict.fromkeys(self._candidates, math.inf), self.get_state()
        try:
            for _ in range(_TIMED_RUNS):
                for name, candidate in self._candidates.items():
                    candidate.set_state(state)  # the state after a timed run might fail a check
                    start = time.perf_counter()
                    candidate.run(inputs)
                    best[name] = min(best[name], time.perf_counter() - start)
        except BackendError as error:
            log.info("auto uses cpu, since %s", error)
            return "cpu"
        finally:
            self.set_state(state)
        winner = min(best, key=best.__getitem__)
        found = ", ".join(f"{name} takes {seconds * 1e3:.3g} ms" for name, seconds in best.items())
        log.info("auto uses %s: %s", winner, found)
        return winner

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        if (size_class := self._size_class) not in self._winners:
            name = self._fastest(inputs) if "gpu" in self._candidates else "cpu"
            self._winners[size_class] = name
            if self._sizes is None:
                self._candidates = {name: self._candidates[name]}
        if (winner := self._candidates[self._winners[size_class]]) is not self._current:
            winner.set_state(self.get_state())
            self._current = winner
        return winner.run(inputs)

    def reset(self) -> None:
        self._current.reset()

    def get_state(self) -> list[Array]:
        return self._current.get_state()

    def set_state(self, state: Sequence[Array]) -> None:
        self._current.set_state(state)
