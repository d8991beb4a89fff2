"""Which schedule a device gives each group, and the order that makes the fewest partitions."""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from samebits import tosa
from samebits.codegen.graph.fusion import Group
from samebits.codegen.loop_ir.loops import Kernel
from samebits.codegen.loop_ir.printer import CPrinter
from samebits.codegen.opencl import candidates, packed, products, tiles
from samebits.codegen.opencl.attention import attention_kernel
from samebits.codegen.opencl.capabilities import Capability
from samebits.codegen.opencl.denormals import LeastExponents
from samebits.codegen.opencl.printer import OpenClPrinter
from samebits.codegen.operators.attention import AttentionGroup
from samebits.codegen.operators.elements import has_element
from samebits.codegen.operators.plain import whole_kernels
from samebits.codegen.program import Target
from samebits.ir import Node, Value


def only_moves(group: Group) -> bool:
    return all(isinstance(node.op, tosa.Movement) for node in group.nodes)


class OpenClTarget(Target):
    """The kernels suit any device. Only their order is chosen for one with `expected`."""

    def __init__(self, expected: Capability):
        self.expected = expected
        self.printers: dict[Kernel, OpenClPrinter] = {}
        self._kernels: dict[tuple[Group, bool], Sequence[Kernel]] = {}
        self._exponents: dict[Value, int] = {}

    def absorbs(self, anchor: Node, producer: Node) -> bool:
        reduces = isinstance(anchor.op, tosa.Reduce | tosa.ArgMax)
        return reduces or isinstance(producer.op, tosa.Slice)

    def kernels(self, group: Group) -> Sequence[Kernel]:
        key = group, group.in_place  # which is decided only after the order
        if key not in self._kernels:
            kernels = self._kernels[key] = _scheduled(group)
            for kernel in kernels:
                exponents = LeastExponents(kernel, self._exponents)
                self.printers[kernel] = OpenClPrinter(kernel, exponents)
            if len(kernels) == 1 and not group.in_place:  # so it writes the whole of its results
                self._exponents |= exponents.stored
        return self._kernels[key]

    def code(self, kernel: Kernel) -> str:
        return "".join(map(repr, self.printers[kernel].candidates))

    def on_cpu(self, kernel: Kernel, intrinsics: Collection[str]) -> tuple[Kernel, str]:
        """The kernel and its C, with the same operands. The device's sizes follow its own."""
        printer = CPrinter(copy := replace(kernel, sizes=[]), intrinsics)
        printer.tables = self.printers[kernel].tables
        code = printer.body()
        copy.sizes += kernel.sizes
        return copy, code

    def regroup(self, groups: list[Group]) -> list[Group]:
        sides = {group: self._runs_on_device(group) for group in groups}
        if False not in sides.values():
            return groups
        return min((_alternating(sides, first) for first in (True, False)), key=lambda x: x[0])[1]

    def _runs_on_device(self, group: Group) -> bool | None:
        """None for a group that may go with either side."""
        node = group.root
        if isinstance(node.op, tosa.Reshape) and node.inputs[0] in self._exponents:
            self._exponents[node.output] = self._exponents[node.inputs[0]]
        if isinstance(node.op, tosa.ControlFlow | tosa.Reshape):
            return None
        if any(self.printers[kernel].needs & ~self.expected for kernel in self.kernels(group)):
            return False
        return None if only_moves(group) else True


def _scheduled(group: Group) -> Sequence[Kernel]:
    if isinstance(group, AttentionGroup):
        return [attention_kernel(group)]
    if not has_element(group.root):
        return whole_kernels(group.root.op, group)
    if group.anchor and products.has_tiles(group.anchor):
        kernel, product = products.tiled(group)
        if product:
            candidates.add_candidates(product)
        return [kernel]
    if group.anchor and packed.has_tiles(group.anchor):
        return packed.PackedKernels(group).kernels()
    return [tiles.plain_kernel(group)]


def _alternating(sides: Mapping[Group, bool | None], side: bool) -> tuple[int, list[Group]]:
    """The partition count and the order, if the CPU and the device alternate greedily.

    Running a group early never delays another, so no order that starts on `side` has fewer.
    """
    groups = list(sides)
    maker = {y: at for at, group in enumerate(groups) for y in group.root.outputs}
    awaited = [{maker[x] for n in group.nodes for x in n.inputs if x in maker} for group in groups]
    # Checks keep their order, so that every back end reports the same failure.
    may_fail = [at for at, group in enumerate(groups) if tosa.may_fail(group.root)]
    for earlier, later in itertools.pairwise(may_fail):
        awaited[later].add(earlier)
    readers = defaultdict(list)
    for at, makers in enumerate(awaited):
        for other in makers:
            readers[other].append(at)
    ready, order, partitions = [at for at, makers in enumerate(awaited) if not makers], [], 0
    while ready:
        postponed = []
        while ready:
            at = heapq.heappop(ready)
            if sides[groups[at]] not in (None, side):
                postponed.append(at)
                continue
            order.append(groups[at])
            for reader in readers[at]:
                awaited[reader].remove(at)
                if not awaited[reader]:
                    heapq.heappush(ready, reader)
        ready, side, partitions = sorted(postponed), not side, partitions + 1
    return partitions, order
