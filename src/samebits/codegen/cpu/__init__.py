"""Schedules for CPUs."""

from samebits.codegen.cpu.arm import DOTPROD, I8MM, NEON
from samebits.codegen.cpu.isa import GENERIC
from samebits.codegen.cpu.x86 import AVX2, AVX512, AVX512_VNNI, AVX_VNNI

ISAS = {
    isa.name: isa for isa in (GENERIC, AVX2, AVX_VNNI, AVX512, AVX512_VNNI, NEON, DOTPROD, I8MM)
}
"""Within an architecture, each is preferred to those before it."""
