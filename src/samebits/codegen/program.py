"""A compiled program: a list of instructions, which launch kernels or jump, over planned memory.

`runtime/program.h` is the same thing in C.
"""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from samebits import tosa
from samebits.codegen.constants.packing import Constant, Parts, data_of, parts_of
from samebits.codegen.graph.factors import with_flushed_factors
from samebits.codegen.graph.fusion import Group, fuse, split_wide_joins
from samebits.codegen.graph.in_place import Chain, chains_in_place
from samebits.codegen.graph.peephole import apply_peepholes
from samebits.codegen.loop_ir.loops import ALIGNMENT, Buffer, Kernel
from samebits.codegen.memory import FIRST_TENSOR, STATE, WEIGHTS, Blob, MemoryBlock, plan_arena
from samebits.codegen.operators.attention import attention_groups
from samebits.codegen.operators.elements import has_element
from samebits.codegen.repeats import identify, parameters_of
from samebits.errors import Requirement
from samebits.ir import Array, Graph, Node, Value
from samebits.ir.rewrite import with_formulas_as_nodes
from samebits.ir.sizes import is_zero, structure, typical
from samebits.ir.state import FedBack
from samebits.progress import tracked


class Target(ABC):
    """The part of code generation that differs between kinds of processor."""

    alignment = ALIGNMENT
    repeats_kernels = False
    """Whether a group's kernels depend on that group alone, and so may serve an equal one."""

    @abstractmethod
    def regroup(self, groups: list[Group]) -> list[Group]:
        """The groups in the order to run them. A target may merge some, and give them `layouts`."""

    @abstractmethod
    def absorbs(self, anchor: Node, producer: Node) -> bool:
        """Whether the anchor's kernel should compute this producer of its first operand itself."""

    @abstractmethod
    def kernels(self, group: Group) -> Sequence[Kernel]:
        """The kernels that compute the group's results, in order. They may add temporaries."""

    @abstractmethod
    def code(self, kernel: Kernel) -> str:
        """The kernel's text. Printing appends any lookup tables to the kernel's operands."""


@dataclass(eq=False)
class Launch:
    """Runs a kernel, with a block for each of its operands."""

    kernel: Kernel
    code: str
    operands: list[MemoryBlock]
    group: Group

    @property
    def cost(self) -> int:
        """The kernel's cycles as a size, supposing that they grow as its largest tensor does."""
        size = self.group.size
        sixteenths = math.ceil(self.kernel.cost * 16 / typical(size))  # sizes take only integers
        return size * sixteenths // 16


@dataclass(eq=False)
class Jump:
    """Continues at instruction `target`. With an operand, it jumps only if that is false."""

    operands: list[MemoryBlock]
    target: int = 0


@dataclass(eq=False)
class Assert:
    """Ends the run if its one operand, the verdict that a check's kernels wrote, is a failure."""

    operands: list[MemoryBlock]
    requirement: Requirement

    @property
    def key(self) -> Hashable:
        return tuple(map(structure, self.requirement))


Instruction = Launch | Jump | Assert
Share = Callable[[Array], MemoryBlock | None]
"""Where a constant lies among the weights that a model's programs share, if it does."""
Watch = Callable[[Launch], None]
"""Sees each launch as soon as its kernel is printed, before memory is planned."""
_SHARED_BYTES = 4096  # a smaller constant stays with its program, and may then stay in registers


@dataclass
class Program:
    weights: Blob
    state: Blob  # as it is before the first run
    instructions: list[Instruction] = field(default_factory=list)
    arena: list[MemoryBlock] = field(default_factory=list)
    arena_size: int = 0
    state_blocks: list[MemoryBlock] = field(default_factory=list)  # one for each graph state
    state_chains: list[Chain | None] = field(default_factory=list)  # None if it is not in place
    # What each block of the weights holds. Equal bytes may come from several tensors.
    packings: dict[MemoryBlock, list[Parts]] = field(default_factory=dict)

    @property
    def launches(self) -> list[Launch]:
        return [instruction for instruction in self.instructions if isinstance(instruction, Launch)]

    @property
    def requirements(self) -> list[Requirement]:
        """The requirements that the program checks, each once."""
        asserts = (x for x in self.instructions if isinstance(x, Assert))
        return list({x.key: x.requirement for x in asserts}.values())

    @property
    def scratch_size(self) -> int:
        """The bytes of scratch memory that each thread needs."""
        spans = (span for launch in self.launches for span in launch.kernel.scratch.values())
        return max((stop for _, stop in spans), default=0)


def build_program(
    graph: Graph,
    target: Target,
    share: Share | None = None,
    watch: Watch | None = None,
    weights_file: Path | None = None,
) -> Program:
    """With `share`, the large constants stay out of the program's own weights."""
    with graph.contract():
        with tosa.in_any_form():
            graph = split_wide_joins(apply_peepholes(graph))
            graph = with_flushed_factors(graph) if graph.is_portable else graph
        return _scheduled(graph, _Scheduler(target, share, watch, weights_file))


def groups_of(graph: Graph, target: Target) -> list[Group]:
    return fuse(graph, has_element, target.absorbs, attention_groups(graph))


def _aliases(groups: Iterable[Group]) -> dict[Value, Value]:
    """For each result that has the very bytes of another tensor, that tensor."""
    aliases: dict[Value, Value] = {}
    for node in (group.root for group in groups):
        if isinstance(node.op, tosa.Reshape | tosa.Check):
            aliases[node.output] = aliases.get(node.inputs[0], node.inputs[0])
    return aliases


def _scheduled(graph: Graph, scheduler: _Scheduler) -> Program:
    program, target = scheduler.program, scheduler.target
    tensors = [*graph.inputs.values(), *graph.outputs.values()]
    io = [MemoryBlock(x.type.nbytes, region) for region, x in enumerate(tensors, FIRST_TENSOR)]
    # After the tensors comes the region of shared weights, and then two for each lent state.
    regions, updates = itertools.count(FIRST_TENSOR + len(io) + 1), []
    for state in graph.states:
        if FedBack.is_lent(state):
            program.state_blocks.append(MemoryBlock(state.value.type.nbytes, next(regions)))
            updates.append(MemoryBlock(state.update.type.nbytes, next(regions)))
        else:
            program.state_blocks.append(program.state.append(state.initial))
            updates.append(scheduler.new_block(state.update))
    count, states = len(graph.inputs), program.state_blocks
    carried = [(count + at, len(graph.outputs) + at) for at in range(len(states))]
    chains = scheduler.schedule(graph, io[:count] + states, io[count:] + updates, carried, True)
    program.state_chains = chains
    # Any other new state is written to separate memory and then copied, since the old state may be
    # read until the very end, and must survive a check that fails.
    for state, chain, update, block in zip(graph.states, chains, updates, states):
        if chain is None and not FedBack.is_lent(state):
            scheduler.copy(state.update, update, block)
    program.arena_size = plan_arena(program.arena, target.alignment)
    return program


class _Printed(NamedTuple):
    """Each operand is a tensor of the graph, or the block that holds a constant."""

    kernel: Kernel
    code: str
    operands: list[Value | MemoryBlock]


class _Scheduler:
    """Appends the instructions of graphs, and of their regions, to one program."""

    def __init__(self, target: Target, share: Share | None, watch: Watch | None, file: Path | None):
        self.target, self.share, self.watch = target, share, watch
        self.scheduled: dict[Hashable, tuple[list[Value], list[_Printed]]] = {}
        self.program = Program(Blob(WEIGHTS, target.alignment, file), Blob(STATE, target.alignment))

    def new_block(self, value: Value) -> MemoryBlock:
        self.program.arena.append(block := MemoryBlock(value.type.nbytes))
        return block

    def add(self, instruction: Instruction, also_live: Sequence[MemoryBlock] = ()) -> None:
        for block in (*instruction.operands, *also_live):
            block.use(len(self.program.instructions))
        self.program.instructions.append(instruction)

    def launch(
        self, group: Group, blocks: dict[Value, MemoryBlock], aliases: Mapping[Value, Value]
    ) -> None:
        """Add the group's kernels. If an equal group came before, they are that group's."""
        key, values = (self.target.repeats_kernels and identify(group)) or (None, [])
        if key in self.scheduled:
            earlier_values, printed = self.scheduled[key]
            if parameters_of(group):
                printed = [self.refilled(x, group) for x in printed]
        else:
            earlier_values, printed = values, list(map(self.printed, self.target.kernels(group)))
            used = {buffer.value for x in printed for buffer in x.kernel.operands}
            is_general = all(x.kernel.refills for x in printed) or not parameters_of(group)
            if key and is_general and used <= {None, *values}:  # temporaries cannot be told apart
                self.scheduled[key] = values, printed
        renamed = dict(zip(earlier_values, values))
        for kernel, code, operands in printed:
            found = [
                self.block_of(renamed.get(x, x), blocks, aliases) if isinstance(x, Value) else x
                for x in operands
            ]
            self.add(launch := Launch(kernel, code, found, group))
            if self.watch:
                self.watch(launch)

    def printed(self, kernel: Kernel) -> _Printed:
        shared = self.shared_constants(kernel)
        kernel.cost = float(kernel.cost)  # a schedule may have left a size there
        code, operands = self.target.code(kernel), list[Value | MemoryBlock]()
        for buffer in kernel.operands:
            if buffer.data is None:
                assert buffer.value is not None
                operands.append(buffer.value)
            else:
                operands.append(shared.get(buffer) or self.own_block(buffer.data, buffer.constant))
                buffer.data = None  # the blob has it now, and weights can be gigabytes
        return _Printed(kernel, code, operands)

    def refilled(self, printed: _Printed, group: Group) -> _Printed:
        """An earlier kernel, with the weights and the bias of this group."""
        (kernel, code, earlier), anchor = printed, group.anchor
        operands = list(earlier)
        for at, buffer in enumerate(kernel.operands):
            if anchor and buffer in kernel.refills:
                data = data_of(constant := kernel.refills[buffer](anchor))
                shared = self.shared_block(data) if buffer.is_shared else None
                operands[at] = shared or self.own_block(data, constant)
        return _Printed(kernel, code, operands)

    def own_block(self, data: Array, constant: Constant | None = None) -> MemoryBlock:
        block = self.program.weights.intern(data)
        parts = parts_of(data if constant is None else constant)
        self.program.packings.setdefault(block, []).append(parts)
        return block

    def shared_constants(self, kernel: Kernel) -> dict[Buffer, MemoryBlock]:
        found = {}
        for buffer in kernel.operands:
            if buffer.data is not None and (block := self.shared_block(buffer.data)):
                found[buffer], buffer.is_shared = block, True
        return found

    def shared_block(self, data: Array) -> MemoryBlock | None:
        return self.share(data) if self.share and data.nbytes >= _SHARED_BYTES else None

    def block_of(
        self, value: Value, blocks: dict[Value, MemoryBlock], aliases: Mapping[Value, Value]
    ) -> MemoryBlock:
        value = aliases.get(value, value)
        if value not in blocks:
            blocks[value] = (
                self.own_block(value.data) if value.data is not None else self.new_block(value)
            )
        return blocks[value]

    def copy(self, like: Value, source: MemoryBlock, destination: MemoryBlock) -> None:
        if source is not destination and not is_zero(like.type.size):
            flat = Value(like.type.with_shape([like.type.size]))
            node = Node(tosa.Reshape(flat.shape), [flat], [flat.type])
            self.launch(Group(node, [node]), {flat: source, node.output: destination}, {})

    def schedule(
        self,
        graph: Graph,
        arguments: Sequence[MemoryBlock],
        results: Sequence[MemoryBlock],
        carried: Sequence[tuple[int, int]] = (),
        outlives_run: bool = False,
    ) -> list[Chain | None]:
        """Add instructions that leave `graph.results` in `results`.

        `carried` has the positions of a parameter and of its next value. For each pair that gets a
        chain, that value is left in the parameter's block instead.
        """
        graph = with_formulas_as_nodes(graph)
        groups = self.target.regroup(groups_of(graph, self.target))
        aliases = _aliases(groups)
        blocks, results = dict(zip(graph.parameters, arguments, strict=True)), list(results)
        pairs = [(graph.parameters[before], graph.results[after]) for before, after in carried]
        groups, chains = chains_in_place(graph, groups, aliases, pairs, outlives_run)
        for (before, after), chain in zip(carried, chains):
            if chain is not None:
                results[after] = arguments[before]
                blocks |= {node.output: arguments[before] for node in chain}
        for value, block in zip(graph.results, results, strict=True):
            value = aliases.get(value, value)
            if value.node is not None and not isinstance(value.op, tosa.WhileLoop):
                blocks.setdefault(value, block)

        for group in tracked("generating code", groups):
            self.run(group, blocks, aliases)
        for value, block in zip(graph.results, results):
            self.copy(value, self.block_of(value, blocks, aliases), block)
        return chains

    def run(
        self, group: Group, blocks: dict[Value, MemoryBlock], aliases: Mapping[Value, Value]
    ) -> None:
        """Add the instructions of one group. An alias has none."""

        def blocks_of(values: Iterable[Value]) -> list[MemoryBlock]:
            return [self.block_of(x, blocks, aliases) for x in values]

        node = group.root
        if isinstance(node.op, tosa.CondIf):
            self.branch(node.op, blocks_of(node.inputs), blocks_of(node.outputs))
        elif isinstance(node.op, tosa.WhileLoop):
            blocks.update(zip(node.outputs, self.repeat(node.op, blocks_of(node.inputs))))
        elif isinstance(node.op, tosa.Check):
            self.launch(group, blocks, aliases)
            self.assert_verdict(node.op.requirement)
        elif node.outputs[0] not in aliases:
            result = blocks.get(node.outputs[0])
            firsts = (blocks.get(aliases.get(x, x)) for x in node.inputs[:1])
            group.in_place = result is not None and result in firsts
            self.launch(group, blocks, aliases)

    def assert_verdict(self, requirement: Requirement) -> None:
        """Add an `Assert` on the verdict that the last kernel wrote."""
        last = self.program.instructions[-1]
        assert isinstance(last, Launch)
        (written,) = last.kernel.written
        verdict = last.operands[last.kernel.operands.index(written)]
        self.add(Assert([verdict], requirement))

    def branch(
        self, op: tosa.CondIf, operands: list[MemoryBlock], results: list[MemoryBlock]
    ) -> None:
        self.add(skip_then := Jump(operands[:1]))
        self.schedule(op.then, operands[1:], results)
        self.add(skip_otherwise := Jump([]))
        skip_then.target = len(self.program.instructions)
        self.schedule(op.otherwise, operands[1:], results)
        skip_otherwise.target = len(self.program.instructions)

    def repeat(self, op: tosa.WhileLoop, initial: list[MemoryBlock]) -> list[MemoryBlock]:
        values = op.body.parameters
        carried, following = list(initial), list(initial)
        # What the loop only reads stays where it is.
        changed = [at for at, after in enumerate(op.body.results) if values[at] is not after]
        for at in changed:
            carried[at], following[at] = self.new_block(values[at]), self.new_block(values[at])
            self.copy(values[at], initial[at], carried[at])
        start, condition = len(self.program.instructions), self.new_block(op.condition.results[0])
        self.schedule(op.condition, carried, [condition])
        self.add(leave := Jump([condition]))
        chains = self.schedule(op.body, carried, following, [(at, at) for at in changed])
        for at, chain in zip(changed, chains):
            if chain is None:
                self.copy(values[at], following[at], carried[at])
        self.add(Jump([], target=start), also_live=carried)
        leave.target = len(self.program.instructions)
        return carried
