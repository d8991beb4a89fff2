"""What a schedule needs to know about an instruction set."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Isa:
    """`lanes` counts 32-bit lanes, and one means scalar code.

    `dot_group` is how many 8-bit products one instruction adds into a lane. `features` is what the
    processor must report: the bits of `sb_cpu_features` in `runtime/features.c`.
    """

    name: str
    architecture: str | None = None
    features: int = 0
    flags: tuple[str, ...] = ()
    header: str | None = None
    lanes: int = 1
    registers: int = 16
    dot_group: int = 2
    natives: frozenset[str] = frozenset()


GENERIC = Isa("generic")
