"""Which instruction set a session uses, on processors other than this one."""

from types import SimpleNamespace

import pytest

from samebits import InputError
from samebits.backends import native

PROCESSORS = {  # the architecture, and what `sb_cpu_features` reports
    "Nehalem": ("x86_64", 0),
    "Alder Lake": ("x86_64", 0b1001),
    "Ice Lake": ("x86_64", 0b0111),
    "Sapphire Rapids": ("x86_64", 0b1111),
    "Cortex-A76": ("aarch64", 0b01),
}


@pytest.mark.parametrize(
    ("processor", "cap", "expected"),
    [
        ("Nehalem", "", "generic"),
        ("Alder Lake", "", "avxvnni"),
        ("Alder Lake", "avx2", "avx2"),
        ("Alder Lake", "avx512vnni", "avxvnni"),
        ("Ice Lake", "", "avx512vnni"),
        ("Ice Lake", "avxvnni", "avx2"),
        ("Sapphire Rapids", "", "avx512vnni"),
        ("Sapphire Rapids", "avx512", "avx512"),
        ("Sapphire Rapids", "neon", "generic"),
        ("Cortex-A76", "", "dotprod"),
        ("Cortex-A76", "avx512", "generic"),
    ],
)
def test_the_best_that_the_processor_has_and_the_cap_allows(processor, cap, expected, monkeypatch):
    architecture, features = PROCESSORS[processor]
    library = SimpleNamespace(sb_cpu_features=lambda: features)
    monkeypatch.setattr(native, "runtime_library", lambda: library)
    monkeypatch.setattr(native, "architecture", lambda: architecture)
    monkeypatch.setenv("SAMEBITS_ISA", cap)
    assert native.chosen_isa().name == expected


def test_an_unknown_cap_gets_the_list(monkeypatch):
    monkeypatch.setenv("SAMEBITS_ISA", "sse2")
    with pytest.raises(InputError, match="generic, avx2, avxvnni"):
        native.chosen_isa()
