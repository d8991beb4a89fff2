"""What a schedule needs to know about an instruction set."""

from __future__ import annotations

from dataclasses import dataclass

from samebits.ir import DType


@dataclass(frozen=True)
class Isa:
    """`lanes` counts 32-bit lanes, and one means scalar code.

    `features` is what the processor must report: the bits of `sb_cpu_features` in
    `runtime/features.c`. `dot_bytes` is the type of activations that a four-way product with int8
    weights takes, if there is such an instruction.

    With vectors, `header` defines `sb_widen_pairs`, and either `sb_dot2` and `sb_interleave2` or
    Arm's products by lane. With `dot_bytes` it also defines `sb_dot4` and `sb_interleave4`. The x86
    headers say what they do. `intrinsics` lists its optional functions, each of which replaces slower
    generic code.
    """

    name: str
    architecture: str | None = None
    features: int = 0
    flags: tuple[str, ...] = ()
    header: str | None = None
    lanes: int = 1
    registers: int = 16
    dot_bytes: DType | None = None
    intrinsics: frozenset[str] = frozenset()


GENERIC = Isa("generic")
