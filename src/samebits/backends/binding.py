"""A loaded program for sizes that vary, and its form for the sizes of one call."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from samebits.backends import native
from samebits.backends.executable import GraphSignature
from samebits.backends.fed_back import lent_facts
from samebits.codegen.memory import worthwhile_passes
from samebits.errors import Requirement
from samebits.ir import Graph, TensorInfo

if TYPE_CHECKING:
    from samebits.codegen.binding import Binding


def binding_facts(binding: Binding, graph: Graph) -> dict[str, Any]:
    """What `BoundProgram` needs to know. This adds rows to the table, so print that afterwards."""
    from samebits.codegen.graph.batches import batch_symbol, bytes_used

    slot, tensors = binding.table.slot, (*graph.inputs.values(), *graph.outputs.values())
    batch, number = None, batch_symbol(graph)
    if number is not None and number < len(binding.symbols.hints):  # and so not a derived factor
        computed, weights = bytes_used(graph)
        largest = binding.table.join("max", dict.fromkeys(map(slot, computed)))
        batch = number, largest, slot(sum(computed)), slot(weights)
    return {
        "batch": batch,
        "shapes": [list(map(slot, x.shape)) for x in tensors],
        "requirements": [(slot(x.low), slot(x.high)) for x in binding.program.requirements],
        "needs": (binding.arena, binding.scratch, binding.shared_cost),
        "symbols": [factor.name for factor in binding.symbols.factors if factor.op is None],
        "lent": lent_facts(graph, binding.program, slot),
        "guards": binding.guards,
        "slots": len(binding.table.rows),
    }


class BoundProgram:
    """Fills in an `sb_program` for the sizes of a call.

    Attributes:
        address: of that `sb_program`, for the last sizes that passed the guards.
        slots: the value of each size expression in the program, for the last sizes that were tried.
        values: the same for the whole batch of the last `bind`.
        passes: the equal pieces that the batch is cut into. One run of the program computes one.
        needs: the bytes of the arena and of the scratch, and the cycles that threads could share.
    """

    def __init__(self, sized_program: int, facts: dict[str, Any]):
        self._sized, self._facts, self._library = sized_program, facts, native.runtime_library()
        self._memory = native.aligned_bytes(self._library.sb_bound_size(sized_program))
        self._slots = np.zeros(facts["slots"], np.int64)
        self.slots: Sequence[int] = self._slots.data
        self._symbols = (ctypes.c_int64 * len(facts["symbols"]))()
        self.slots_address: int = self._slots.ctypes.data
        self.address: int = self._memory.ctypes.data
        self.sizes: Sequence[int] | None = None
        self._end = 0  # the slot at which the last try stopped, which names its failed guard
        self.values: Sequence[int] = []
        self.passes, self.needs = 1, (0, 0, 0)

    def bind(self, sizes: Sequence[int]) -> str | None:
        """None, or else what the program assumes and these sizes break."""
        if assumed := self._bind(sizes):
            return assumed
        self.sizes, self.passes = sizes, 1
        values = self.values = self._slots.copy().data
        if self._facts["batch"]:
            at, *byte_counts = self._facts["batch"]
            passes = worthwhile_passes(sizes[at], *(values[slot] for slot in byte_counts))
            if passes > 1 and not self._bind([*sizes[:at], sizes[at] // passes, *sizes[at + 1 :]]):
                self.passes, values = passes, self._slots.data
        arena, scratch, cost = (values[slot] for slot in self._facts["needs"])
        self.needs = arena, scratch, cost * self.passes
        return None

    def try_sizes(self, sizes: Sequence[int]) -> bool:
        """Bind only `slots` and the program at `address`. Any other use needs `bind`."""
        self._symbols[:] = sizes  # type: ignore[call-overload]
        self._end = self._library.sb_bind(
            self._sized, self._symbols, self.slots_address, self.address
        )
        return bool(self._end == len(self.slots))

    @property
    def last_tried(self) -> list[int]:
        return list(self._symbols)

    def _bind(self, sizes: Sequence[int]) -> str | None:
        if self.try_sizes(sizes):
            return None
        return str(self._facts["guards"].get(str(self._end), "smaller sizes"))

    def signature(self, unbound: GraphSignature) -> GraphSignature:
        size = self.values.__getitem__
        infos = tuple(
            TensorInfo(x.name, tuple(map(size, slots)), x.dtype, x.quantization)
            for x, slots in zip(unbound.inputs + unbound.outputs, self._facts["shapes"])
        )
        count = len(unbound.inputs)
        return GraphSignature(infos[:count], infos[count:], unbound.states, unbound.notices)

    def requirement(self, number: int, unbound: Requirement) -> Requirement:
        low, high = (self.values[slot] for slot in self._facts["requirements"][number])
        named = zip(self._facts["symbols"], self.sizes or ())
        where = " and ".join(f"{name} is {size}" for name, size in named if name in unbound.rule)
        return unbound._replace(
            rule=unbound.rule + (where and f", where {where}"), low=low, high=high
        )
