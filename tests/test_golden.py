"""Hashes that pin the bits. One may change only to correct a wrong result.

`python -m tests.test_golden` adds the hashes that are missing, and never replaces one.
"""

import hashlib
import json
import math
from pathlib import Path

import numpy as np
import pytest

from samebits import Session
from samebits.backends import cpu, native
from samebits.inputs.files import default_shape
from samebits.numerics.hashing import tensor_hash
from tests.support import corpus, isas
from tests.support.marks import slow_except

GOLDEN_FILE = Path(__file__).with_name("golden.json")
GOLDEN = json.loads(GOLDEN_FILE.read_text())
QUICK = ["kws_int8", "resnet8_float", "micro_kws_qop_int8"]

pytestmark = pytest.mark.filterwarnings("ignore::samebits.SamebitsWarning")


def stable_input(info):
    """From a hash function, since NumPy does not promise to keep its random streams."""
    shape = default_shape(info)
    stream = hashlib.shake_128(info.name.encode()).digest(2 * math.prod(shape))
    numbers = np.frombuffer(stream, "<i2").reshape(shape)
    return (numbers / 2**15 if info.dtype.kind == "f" else numbers).astype(info.dtype)


def output_hash(name, **options):
    shapes, constants = corpus.SHAPES.get(name), corpus.CONSTANTS.get(name)
    session = Session(corpus.model(name), shapes=shapes, constants=constants, **options)
    outputs = session.run({info.name: stable_input(info) for info in session.inputs})
    return "".join(tensor_hash(y)[: max(16 // len(outputs), 4)] for y in outputs.values())


@pytest.mark.parametrize("name", slow_except(QUICK, GOLDEN))
def test_reference(name):
    assert output_hash(name, backend="reference") == GOLDEN[name]


@pytest.mark.parametrize("name", slow_except(QUICK, GOLDEN))
def test_cpu_with_every_instruction_set_and_thread_count(name, monkeypatch):
    monkeypatch.setattr(cpu, "THREADED_COST", 0)  # or small models would keep to one thread
    for isa in native.host_isas():
        monkeypatch.setenv("SAMEBITS_ISA", isa.name)
        for threads in (1, 2, 3):
            assert output_hash(name, threads=threads) == GOLDEN[name], (isa.name, threads)


@pytest.mark.slow
@pytest.mark.parametrize("isa", ["avxvnni", "avx512", "avx512vnni"])
@pytest.mark.parametrize("name", GOLDEN)
def test_newer_x86_under_emulation(name, isa, monkeypatch):
    if isas.is_native(isa):
        pytest.skip(f"the processor has {isa}, so the test above runs it")
    runnable = isas.runnable(isa)
    monkeypatch.setattr(native, "chosen_isa", lambda: runnable)
    assert output_hash(name, threads=2) == GOLDEN[name]


if __name__ == "__main__":
    names = [
        path.stem
        for kind in ("onnx", "tflite")
        for path in corpus.shared(f"models/{kind}").iterdir()
    ]
    for name in sorted(set(names) - set(GOLDEN)):
        GOLDEN[name] = output_hash(name, backend="reference")
        GOLDEN_FILE.write_text(json.dumps(GOLDEN, indent=2, sort_keys=True) + "\n")
