"""Arm64."""

from samebits.codegen.cpu.isa import Isa

NEON = Isa("neon", "aarch64")
