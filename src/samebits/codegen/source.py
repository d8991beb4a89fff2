"""A program as C source: its distinct kernels, and its schedule as a table."""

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
    places: list[str] = []
    definitions, steps = [], []
    checks = {requirement: at for at, requirement in enumerate(program.requirements)}
    for step in program.steps:
        if isinstance(step, Jump):
            kind = "SB_JUMP_UNLESS" if step.condition else "SB_JUMP"
            steps.append(f"{{NULL, {len(places)}, {step.target}, {kind}}},")
            blocks = [step.condition] if step.condition else []
        elif isinstance(step, Assert):
            steps.append(f"{{NULL, {len(places)}, {checks[step.requirement]}, SB_ASSERT}},")
            blocks = [step.condition]
        else:
            note = comment(f"{step.group.title}: {', '.join(step.group.sources)}")
            if (body := step.code) not in symbols:
                symbols[body] = f"{name}_kernel{len(symbols)}"
                definitions.append(f"{note}\nSB_KERNEL({symbols[body]}) {{\n{body}\n}}\n")
            kind = "SB_PARALLEL" if step.kernel.is_parallel else "SB_SERIAL"
            steps.append(f"{{{symbols[body]}, {len(places)}, {step.kernel.work}, {kind}}}, {note}")
            blocks = step.operands
        places += [f"{{{block.space}, {block.offset}}}," for block in blocks]

    files: list[list[str]] = [[] for _ in range(max(min(units, len(definitions)), 1))]
    sizes = [0] * len(files)
    for definition in sorted(definitions, key=len, reverse=True) if units > 1 else definitions:
        smallest = sizes.index(min(sizes))
        files[smallest].append(definition)
        sizes[smallest] += len(definition)
    rows = [f"{{{at}, {c_string(x.node)}, {c_string(x.rule)}}}," for x, at in checks.items()]
    fields = f"steps, places, {'checks' if checks else 'NULL'}, {len(steps)}"
    files[0] += [
        *(f"SB_HIDDEN sb_kernel {symbol};" for symbol in symbols.values()),
        _table("sb_place", "places", places or ["{0, 0},"]),
        _table("sb_step", "steps", steps or ["{NULL, 0, 0, SB_JUMP},"]),
        *([_table("sb_check", "checks", rows)] if checks else []),
        f"const sb_program {name} = {{{fields}}};\n",
    ]
    includes = "".join(f'#include "{header}"\n' for header in ("program.h", *headers))
    return ["\n".join([includes, *file]) for file in files]


def _table(kind: str, name: str, rows: Sequence[str]) -> str:
    return "\n  ".join([f"\nstatic const {kind} {name}[] = {{", *rows]) + "\n};"
