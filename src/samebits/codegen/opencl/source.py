"""A graph as the C tables of `runtime/gpu/gpu.h`, with its OpenCL source inside them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from samebits.codegen.binding import Binding
from samebits.codegen.cpu.isa import Isa
from samebits.codegen.loop_ir.literals import c_array, c_string
from samebits.codegen.loop_ir.printer import comment
from samebits.codegen.memory import ARENA, FIRST_TENSOR, STATE, WEIGHTS, MemoryBlock
from samebits.codegen.opencl.capabilities import Capability
from samebits.codegen.opencl.printer import PrintedCandidate
from samebits.codegen.opencl.target import OpenClTarget, only_moves
from samebits.codegen.program import Launch, build_program
from samebits.codegen.source import program_source
from samebits.errors import BackendError
from samebits.errors.advice import advice
from samebits.ir import Graph
from samebits.ir.sizes import hint, varies
from samebits.ir.symbols import Symbols

_MAX_LITERAL = 4000  # characters; C99 promises no more in one string
_MAX_REGION = 2**32 - 1  # bytes; kernels take 32-bit offsets


def _array(declaration: str, rows: Iterable[object], last: str) -> str:
    """`last` keeps the array from being empty."""
    return c_array(declaration, [*(f"{row}," for row in rows), last])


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
            program.weights.size + program.weights.alignment,
            program.arena_size,
            program.state.size,
            *(x.type.nbytes for x in (*graph.inputs.values(), *graph.outputs.values())),
        ]
        assert len(self.region_sizes) == FIRST_TENSOR + sum(self._io_counts)
        known = self.region_sizes[WEIGHTS], self.region_sizes[STATE]
        largest = max(known if varies(self.region_sizes) else self.region_sizes)
        if largest > _MAX_REGION:
            step = advice("use --backend cpu", "leave out --gpu")
            raise BackendError(f"on a GPU, the model would need a buffer of over 4 GiB. {step}")
        self._numbers: dict[str, int] = {}  # of each distinct kernel's first candidate
        self._candidates: list[tuple[PrintedCandidate, Launch]] = []
        for launch in program.launches:
            if launch.code not in self._numbers:
                self._numbers[launch.code] = len(self._candidates)
                found = self.target.printers[launch.kernel].candidates
                self._candidates += ((candidate, launch) for candidate in found)
        blocks = dict.fromkeys(x for launch in program.launches for x in launch.operands)
        self._tensors = {block: number for number, block in enumerate(blocks)}
        empty = (replace(x, code="") if isinstance(x, Launch) else x for x in program.instructions)
        self._on_cpu = replace(program, instructions=list(empty))
        self._cpu_headers: list[str] = []
        self._binding: Binding | None = None

    def _needs(self, launch: Launch) -> Capability:
        return self.target.printers[launch.kernel].needs

    @property
    def leaves_device(self) -> bool:
        """Whether the expected device would leave any kernel to the CPU."""
        return any(self._needs(launch) & ~self.target.expected for launch in self.program.launches)

    @property
    def opencl(self) -> str:
        """The main source. Each kernel is compiled only on a device that has what it needs."""
        return "".join(
            f"\n#if SB_HAS({self._needs(launch):#x})\n{self._function(number)}#endif\n"
            for number, (candidate, launch) in enumerate(self._candidates)
            if not candidate.group_size
        )

    def _function(self, number: int) -> str:
        candidate, launch = self._candidates[number]
        kind = f"SB_IN_GROUPS_OF({candidate.group_size})" if candidate.group_size else "__kernel"
        return f"{comment(launch.group.title)}\n{kind} void k{number}{candidate.text}\n"

    def add_cpu_kernels(self, isa: Isa | None = None) -> None:
        """Print each kernel as C too, so that it can run on either side."""
        headers, intrinsics = ([isa.main_header], isa.intrinsics) if isa else ([], frozenset())
        self._cpu_headers = ["gpu_kernels.h", *headers]
        for launch in self._on_cpu.launches:
            launch.kernel, launch.code = self.target.on_cpu(launch.kernel, intrinsics)

    def bind(self, symbols: Symbols) -> Binding:
        """Let the sizes vary. Any kernels for the CPU must have been added."""
        self._binding = binding = Binding(self._on_cpu, symbols, self.target.alignment)
        regions = [binding.table.slot(size) for size in self.region_sizes]
        regions[ARENA] = binding.arena
        self._size_slots = [*(binding.table.slot(x.size) for x in self._tensors), *regions]
        return binding

    def c_source(self, name: str) -> str:
        """Defines `const sb_gpu_program NAME`, and after `bind` also `NAME_sized`."""
        headers, sizes = self._cpu_headers or ["gpu.h"], self.region_sizes
        cpu = program_source(self._on_cpu, f"{name}_cpu", headers, self._binding)
        tables = [
            *self._instruction_tables(),
            *self._candidate_tables(),
            _array("static const sb_gpu_tensor tensors", self._tensor_rows(), "{0, 0, 0, 0}"),
            text_array("static const char *const source", self.opencl),
        ]
        if self._binding:  # the regions that vary are allocated once their sizes are known
            cpu = f"#define {name}_cpu_sized {name}_sized\n{cpu}"
            sizes = [size if at in (WEIGHTS, STATE) else 0 for at, size in enumerate(sizes)]
            tables.append(_array("static const uint32_t size_slots", self._size_slots, "0"))
        tables.append(_array("static const uint32_t region_sizes", sizes, "0"))
        counts = ", ".join(map(str, (len(self._candidates), len(self._tensors), *self._io_counts)))
        fields = f"&{name}_cpu, launches, candidates, operands, tensors, region_sizes, source"
        fields += f", {counts}, {bool(self._cpu_headers):d}"
        fields += f", {'size_slots' if self._binding else 'NULL'}"
        return "\n".join([cpu, *tables, f"\nconst sb_gpu_program {name} = {{{fields}}};\n"])

    def _candidate_tables(self) -> Iterator[str]:
        rows = []
        for number, (x, _) in enumerate(self._candidates):
            if x.group_size:
                yield text_array(f"static const char *const source{number}", self._function(number))
            numbers = f"{x.group_size}, {x.group_bytes}, {x.groups}, {x.groups_size}"
            source = f"source{number}" if x.group_size else "NULL"
            rows.append(f"{{{c_string(x.name)}, {source}, {numbers}}}")
        yield _array("static const sb_gpu_candidate candidates", rows, "{0}")

    def _instruction_tables(self) -> list[str]:
        rows: list[str] = []
        operands: list[str] = []
        begun: set[tuple[object, MemoryBlock]] = set()  # a group's later kernel may add to a result
        for launch, on_cpu in zip(self.program.instructions, self._on_cpu.instructions):
            if not (isinstance(launch, Launch) and isinstance(on_cpu, Launch)):
                rows.append('{0, 0, 0, 0, 0, 0, 0, 1, "", ""}')
                continue
            group, kernel = launch.group, launch.kernel
            printer, number = self.target.printers[kernel], self._numbers[launch.code]
            numbers = number, len(printer.candidates), printer.needs
            places = len(operands), len(launch.operands)
            sizes = len(launch.operands) + len(on_cpu.kernel.sizes) - len(kernel.sizes)
            texts = (c_string(text[:200]) for text in (group.title, next(iter(group.sources), "")))
            fields = [
                *(f"{n:d}" for n in (*numbers, *places, sizes, printer.size_count)),
                f"{only_moves(group):d}",
                *texts,
            ]
            rows.append(f"{{{', '.join(fields)}}}")
            for buffer, block in zip(kernel.operands, launch.operands):
                writes = buffer in kernel.written
                reads = not writes or group.in_place or (group, block) in begun
                operands.append(f"{{{self._tensors[block]}, {reads:d}, {writes:d}}}")
                begun.add((group, block))
        return [
            _array("static const sb_gpu_instruction launches", rows, "{0}"),
            _array("static const sb_gpu_operand operands", operands, "{0, 0, 0}"),
        ]

    def _tensor_rows(self) -> Iterator[str]:
        tests = (x for x in self.program.instructions if not isinstance(x, Launch))
        conditions = {block for test in tests for block in test.operands}
        for block in self._tensors:
            offset = 0 if self._binding else block.offset
            size = min(hint(block.size), _MAX_REGION)
            yield f"{{{block.region}, {offset}, {size}, {block in conditions:d}}}"
