"""A program as C source: its distinct kernels, and its instructions as a table."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence

from samebits.codegen.binding import Binding
from samebits.codegen.loop_ir.literals import c_array, c_string
from samebits.codegen.loop_ir.printer import comment
from samebits.codegen.memory import ARENA, REPACKED
from samebits.codegen.program import Assert, Instruction, Jump, Launch, Program


def program_source(
    program: Program, name: str, headers: Sequence[str], binding: Binding | None = None
) -> str:
    """A C file that defines `const sb_program NAME`.

    With a `binding`, that program is unbound, and it also defines `sb_sized_program NAME_sized`.
    """
    includes = "".join(f'#include "{header}"\n' for header in ("program.h", *headers))
    if any(block.region == REPACKED for block in program.packings):
        includes = f"#define SB_READS_REPACKED\n{includes}"
    kernels = KernelFunctions(name)
    definitions = list(filter(None, map(kernels.define, program.launches)))
    return "\n".join([includes, *definitions, program_tables(program, kernels, binding)])


class KernelFunctions:
    """Names the distinct kernels of the program `name`."""

    def __init__(self, name: str):
        self.name = name
        self.symbols: dict[str, str] = {}  # by code

    def define(self, launch: Launch) -> str | None:
        """The C function for its kernel, unless an earlier launch had the same."""
        if launch.code in self.symbols:
            return None
        symbol = self.symbols[launch.code] = f"{self.name}_kernel{len(self.symbols)}"
        return f"{_note(launch)}\nSB_KERNEL({symbol}) {{\n{launch.code}\n}}\n"


def _note(launch: Launch) -> str:
    return comment(f"{launch.group.title}: {', '.join(launch.group.sources)}")


def program_tables(program: Program, kernels: KernelFunctions, binding: Binding | None) -> str:
    """All of the program but the functions of its `kernels`, which may be in other files."""
    name, symbols = kernels.name, kernels.symbols
    refs: list[str] = []
    instructions = []
    checks: dict[Hashable, int] = {}
    for x in program.instructions:
        if isinstance(x, Jump):
            kind = "SB_JUMP_UNLESS" if x.operands else "SB_JUMP"
            row = f"{{NULL, {len(refs)}, {x.target}, {kind}}},"
        elif isinstance(x, Assert):
            row = f"{{NULL, {len(refs)}, {checks.setdefault(x.key, len(checks))}, SB_ASSERT}},"
        else:
            kind = "SB_PARALLEL" if x.kernel.is_parallel else "SB_SERIAL"
            work = 0 if binding else x.kernel.work
            row = f"{{{symbols[x.code]}, {len(refs)}, {work}, {kind}}}, {_note(x)}"
        instructions.append(row)
        refs += _references(x, sizes_vary=binding is not None)

    requirements = enumerate(program.requirements)
    rows = [f"{{{at}, {c_string(x.node)}, {c_string(x.rule)}}}," for at, x in requirements]
    fields = f"instructions, refs, {'checks' if checks else 'NULL'}, {len(instructions)}"
    parts = [
        *(f"SB_HIDDEN sb_kernel {symbol};" for symbol in symbols.values()),
        _table("sb_buffer_ref", "refs", refs or ["{0, 0},"]),
        _table("sb_instruction", "instructions", instructions or ["{NULL, 0, 0, SB_JUMP},"]),
        *([_table("sb_check", "checks", rows)] if checks else []),
        f"const sb_program {name} = {{{fields}}};\n",
    ]
    if binding:
        counts = f"{len(binding.table.rows)}, {len(refs)}, {binding.arena}, {binding.scratch}"
        fields = f"&{name}, size_rows, ref_slots, launch_slots, {counts}"
        parts += [
            '#include "binding.h"',
            *(_table(*table) for table in binding.tables()),
            f"const sb_sized_program {name}_sized = {{{fields}}};\n",
        ]
    return "\n".join(parts)


def _references(instruction: Instruction, sizes_vary: bool) -> Iterator[str]:
    """Its operands, and then room for a kernel's sizes. Binding fills in whatever varies."""
    for block in instruction.operands:
        offset = 0 if sizes_vary and block.region == ARENA else block.offset
        region = "SB_REPACKED" if block.region == REPACKED else block.region
        yield f"{{{region}, {offset}}},"
    if isinstance(instruction, Launch):
        yield from ["{0, 0},"] * len(instruction.kernel.sizes)


def _table(kind: str, name: str, rows: Sequence[str]) -> str:
    return c_array(f"static const {kind} {name}", rows)
