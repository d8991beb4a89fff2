"""A graph as the C tables of `runtime/gpu/gpu.h`, with its OpenCL source inside them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from samebits.codegen.cpu.isa import Isa
from samebits.codegen.cpu.target import CpuTarget
from samebits.codegen.literals import c_string
from samebits.codegen.memory import FIRST_TENSOR, MemoryBlock
from samebits.codegen.opencl.capabilities import Capability
from samebits.codegen.opencl.target import OpenClTarget, only_moves
from samebits.codegen.printer import comment
from samebits.codegen.program import Launch, build_program
from samebits.codegen.source import program_source
from samebits.errors import support
from samebits.ir import Graph

_MAX_LITERAL = 4000  # characters; C99 promises no more in one string
_MAX_REGION = 2**32 - 1


def _array(declaration: str, rows: Iterable[str], last: str) -> str:
    """`last` keeps the array from being empty."""
    return "\n  ".join([f"\n{declaration}[] = {{", *(f"{row}," for row in rows), last]) + "\n};"


def text_array(declaration: str, text: str) -> str:
    """`text` as a null-terminated array of strings."""
    pieces = (text[at : at + _MAX_LITERAL] for at in range(0, len(text), _MAX_LITERAL))
    rows = ("\n  ".join(map(c_string, piece.splitlines(keepends=True))) for piece in pieces)
    return _array(declaration, rows, "NULL")


class DeviceProgram:
    """A graph compiled for any device, in the order that suits one with `expected`."""

    def __init__(self, graph: Graph, expected: Capability):
        self.target = OpenClTarget(expected)
        self.program = program = build_program(graph, self.target)
        self._io_counts = len(graph.inputs), len(graph.outputs)
        self.region_sizes = [
            sum(map(len, program.weights.chunks())),
            program.arena_size,
            program.state.size,
            *(x.type.nbytes for x in (*graph.inputs.values(), *graph.outputs.values())),
        ]
        assert len(self.region_sizes) == FIRST_TENSOR + sum(self._io_counts)
        support(max(self.region_sizes) <= _MAX_REGION, "more than 4 GB in one buffer on a GPU")
        texts = dict.fromkeys(launch.code for launch in program.launches)
        self._numbers = {text: number for number, text in enumerate(texts)}

    def _needs(self, launch: Launch) -> Capability:
        return self.target.printers[launch.kernel].needs

    @property
    def leaves_device(self) -> bool:
        """Whether the expected device would leave any kernel to the CPU."""
        return any(self._needs(launch) & ~self.target.expected for launch in self.program.launches)

    @property
    def opencl(self) -> str:
        """The OpenCL source. Each kernel is compiled only on a device that has what it needs."""
        first_uses = {launch.code: launch for launch in reversed(self.program.launches)}
        return "".join(
            f"\n#if SB_HAS({self._needs(first_uses[text]):#x})\n"
            f"{comment(first_uses[text].group.title)}\n__kernel void k{number}{text}\n#endif\n"
            for text, number in self._numbers.items()
        )

    def c_source(self, name: str, cpu_kernels: bool = True, isa: Isa | None = None) -> str:
        """Defines `const sb_gpu_program NAME`. Its CPU kernels may use the intrinsics of `isa`."""
        headers, intrinsics = (CpuTarget(isa).headers, isa.intrinsics) if isa else ([], frozenset())
        instructions = list(self.program.instructions)
        for at, launch in enumerate(instructions):
            if isinstance(launch, Launch):
                code = self.target.cpu_code(launch.kernel, intrinsics) if cpu_kernels else ""
                instructions[at] = replace(launch, code=code)
        headers = ["gpu_kernels.h", *headers] if cpu_kernels else ["gpu.h"]
        on_cpu = replace(self.program, instructions=instructions)
        (cpu,) = program_source(on_cpu, f"{name}_cpu", headers)
        blocks = dict.fromkeys(x for launch in self.program.launches for x in launch.operands)
        tensors = {block: number for number, block in enumerate(blocks)}
        tables = [
            *self._instruction_tables(tensors),
            _array("static const sb_gpu_tensor tensors", self._tensor_rows(blocks), "{0, 0, 0, 0}"),
            _array("static const uint32_t region_sizes", map(str, self.region_sizes), "0"),
            text_array("static const char *const source", self.opencl),
        ]
        counts = ", ".join(map(str, (len(tensors), *self._io_counts, int(cpu_kernels))))
        fields = f"&{name}_cpu, launches, operands, tensors, region_sizes, source, {counts}"
        return "\n".join([cpu, *tables, f"\nconst sb_gpu_program {name} = {{{fields}}};\n"])

    def _instruction_tables(self, tensors: dict[MemoryBlock, int]) -> list[str]:
        rows: list[str] = []
        operands: list[str] = []
        begun: set[tuple[object, MemoryBlock]] = set()  # a group's later kernel may add to a result
        for launch in self.program.instructions:
            if not isinstance(launch, Launch):
                rows.append('{0, 0, 0, 0, 1, "", ""}')
                continue
            group, kernel, number = launch.group, launch.kernel, self._numbers[launch.code]
            numbers = number, self._needs(launch), len(operands), len(launch.operands)
            texts = (c_string(text[:200]) for text in (group.title, next(iter(group.sources), "")))
            fields = [*(f"{n:d}" for n in (*numbers, only_moves(group))), *texts]
            rows.append(f"{{{', '.join(fields)}}}")
            for buffer, block in zip(kernel.operands, launch.operands):
                writes = buffer in kernel.written
                reads = not writes or group.in_place or (group, block) in begun
                operands.append(f"{{{tensors[block]}, {reads:d}, {writes:d}}}")
                begun.add((group, block))
        return [
            _array("static const sb_gpu_instruction launches", rows, '{0, 0, 0, 0, 0, "", ""}'),
            _array("static const sb_gpu_operand operands", operands, "{0, 0, 0}"),
        ]

    def _tensor_rows(self, tensors: Iterable[MemoryBlock]) -> Iterator[str]:
        tests = (x for x in self.program.instructions if not isinstance(x, Launch))
        conditions = {block for test in tests for block in test.operands}
        for block in tensors:
            yield f"{{{block.region}, {block.offset}, {block.size}, {block in conditions:d}}}"
