"""A program as C source: its distinct kernels, and its instructions as a table."""

from __future__ import annotations

from collections.abc import Sequence

from samebits.codegen.literals import c_string
from samebits.codegen.printer import comment
from samebits.codegen.program import Assert, Jump, Program


def program_source(
    program: Program, name: str, headers: Sequence[str], units: int = 1
) -> list[str]:
    """C files that together define `const sb_program NAME`. They can be compiled in parallel."""
    symbols: dict[str, str] = {}
    refs: list[str] = []
    definitions, instructions = [], []
    checks = {requirement: at for at, requirement in enumerate(program.requirements)}
    for instruction in program.instructions:
        if isinstance(instruction, Jump):
            kind = "SB_JUMP_UNLESS" if instruction.operands else "SB_JUMP"
            row = f"{{NULL, {len(refs)}, {instruction.target}, {kind}}},"
        elif isinstance(instruction, Assert):
            row = f"{{NULL, {len(refs)}, {checks[instruction.requirement]}, SB_ASSERT}},"
        else:
            note = comment(f"{instruction.group.title}: {', '.join(instruction.group.sources)}")
            if (body := instruction.code) not in symbols:
                symbols[body] = f"{name}_kernel{len(symbols)}"
                definitions.append(f"{note}\nSB_KERNEL({symbols[body]}) {{\n{body}\n}}\n")
            kind = "SB_PARALLEL" if instruction.kernel.is_parallel else "SB_SERIAL"
            row = f"{{{symbols[body]}, {len(refs)}, {instruction.kernel.work}, {kind}}}, {note}"
        instructions.append(row)
        refs += [f"{{{block.region}, {block.offset}}}," for block in instruction.operands]

    files: list[list[str]] = [[] for _ in range(max(min(units, len(definitions)), 1))]
    sizes = [0] * len(files)
    for definition in sorted(definitions, key=len, reverse=True) if units > 1 else definitions:
        smallest = sizes.index(min(sizes))
        files[smallest].append(definition)
        sizes[smallest] += len(definition)
    rows = [f"{{{at}, {c_string(x.node)}, {c_string(x.rule)}}}," for x, at in checks.items()]
    fields = f"instructions, refs, {'checks' if checks else 'NULL'}, {len(instructions)}"
    files[0] += [
        *(f"SB_HIDDEN sb_kernel {symbol};" for symbol in symbols.values()),
        _table("sb_buffer_ref", "refs", refs or ["{0, 0},"]),
        _table("sb_instruction", "instructions", instructions or ["{NULL, 0, 0, SB_JUMP},"]),
        *([_table("sb_check", "checks", rows)] if checks else []),
        f"const sb_program {name} = {{{fields}}};\n",
    ]
    includes = "".join(f'#include "{header}"\n' for header in ("program.h", *headers))
    return ["\n".join([includes, *file]) for file in files]


def _table(kind: str, name: str, rows: Sequence[str]) -> str:
    return "\n  ".join([f"\nstatic const {kind} {name}[] = {{", *rows]) + "\n};"
