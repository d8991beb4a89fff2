"""Every candidate of a kernel gives the reference's bytes, and the fastest that fits is kept."""

import ctypes

import numpy as np
import pytest

from samebits import InputError, Session
from samebits.backends.gpu import GpuExecutable
from samebits.codegen.opencl.capabilities import Capability
from samebits.codegen.opencl.source import DeviceProgram
from samebits.codegen.operators.attention import AttentionGroup
from samebits.loader import Source
from samebits.passes.attention import hide_masked_keys
from samebits.session.specialization import Specialization
from tests.backends.gpu.candidates import PRODUCTS, attention, products
from tests.backends.gpu.devices import CANDIDATES, faulty_driver, recipe_of, run_on_gpu, sides
from tests.support.checks import assert_same_bits
from tests.support.onnx_models import onnx_model
from tests.support.random_attention import RandomAttention

SLOW = pytest.mark.slow


def slow_after(count, cases):
    return [pytest.param(x, marks=[SLOW] * (at >= count)) for at, x in enumerate(cases)]


def candidates_of(graph):
    """Those of the graph's last kernel."""
    compiled = DeviceProgram(graph, ~Capability.NONE)
    return compiled.target.printers[compiled.program.launches[-1].kernel].candidates


def assert_each_has_the_same_bits(graph, inputs):
    names = [x.name for x in candidates_of(graph)]
    assert 1 < len(names) <= len(CANDIDATES)
    for number, name in enumerate(names):
        assert run_on_gpu(graph, inputs, candidate=number).choices[-1] == name


@pytest.mark.parametrize("name", slow_after(2, PRODUCTS))
def test_products(pocl, name):
    assert_each_has_the_same_bits(*products([name]))


@SLOW
@pytest.mark.parametrize("seed", range(12))
def test_attention(pocl, seed):
    assert_each_has_the_same_bits(*attention(seed))


@SLOW
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("sizes", [(37, 2100, 16, 20), (5, 70, 512, 509)])
def test_attention_with_more_scores_than_fit(pocl, seed, sizes):
    assert_each_has_the_same_bits(*attention(seed, sizes))


@pytest.mark.parametrize("seed", slow_after(1, [6, 1, 4, 7]))
def test_attention_can_run_on_the_cpu_instead(flushing, seed):
    assert sides(run_on_gpu(*attention(seed, (21, 1100, 16, 20))))[-1] == "cpu"


def test_attention_stores_no_scores():
    graph = hide_masked_keys(RandomAttention(0, 4, hostile=False).graph)
    groups = [x.group for x in DeviceProgram(graph, ~Capability.NONE).program.launches]
    assert sum(isinstance(group, AttentionGroup) for group in groups) == 4
    assert not any("MATMUL" in x.title for x in groups if not isinstance(x, AttentionGroup))


@SLOW
@pytest.mark.parametrize("candidate", CANDIDATES)
def test_sizes_that_vary(pocl, candidate):
    rng = np.random.default_rng(0)
    model = onnx_model(
        """(float[n, 12] x) => (float[n, 40] y, float[n, n] z) {
            h = MatMul(x, w)  k = Transpose(x)  s = MatMul(x, k)
            first = Gather<axis = 1>(x, zero)  row = Transpose(first)
            sees = LessOrEqual(row, first)  masked = Where(sees, s, low)
            p = Softmax(masked)  y = MatMul(p, h)  t = Transpose(h)  z = MatMul(h, t)
        }""",
        w=rng.standard_normal((12, 40), np.float32),
        zero=np.array([0]),
        low=np.float32(-np.inf),
    )
    source, reference, gpu = Source(model), Session(model, backend="reference"), None
    for length in (5, 2, 131, 16, 17, 64, 65, 700, 3):
        call = Specialization(source.interface.inputs, {"x": (length, 12)}, {}, free=True)
        gpu = gpu or GpuExecutable(call.recipe(source, {}), candidate=candidate)
        assert gpu.bind(call.sizes) is None
        x = np.sort(rng.standard_normal((length, 12), np.float32), 0)  # so the mask is causal
        assert_same_bits(gpu.run([x]), reference.run({"x": x}).values())


@pytest.fixture
def gpu_with(pocl, tmp_path, monkeypatch):
    """Makes the device a GPU whose clock is `driver.c`'s. Gives its count of timed kernels."""

    def use(group_bytes, **faults):
        driver = faulty_driver(tmp_path, group_bytes=group_bytes, **faults)
        monkeypatch.setenv("SAMEBITS_OPENCL", str(driver))
        monkeypatch.setenv("SAMEBITS_GPU_TUNING", "1000")
        return ctypes.c_int.in_dll(ctypes.CDLL(str(driver)), "timed")

    return use


def test_the_fastest_is_chosen_once(gpu_with, monkeypatch):
    timed, (graph, inputs) = gpu_with(32768, fastest=128), products(["float pointwise"])
    recipe = recipe_of(graph)
    first = GpuExecutable(recipe)
    assert first.choices == ["64x64 staged"]  # the next has as many items, and is no faster
    assert timed.value > 0
    timed.value = 0
    second = GpuExecutable(recipe)
    assert (second.choices, timed.value) == (first.choices, 0)
    monkeypatch.setenv("SAMEBITS_GPU_TUNING", "0")
    untuned = GpuExecutable(recipe)
    assert (untuned.choices, timed.value) == (["plain"], 0)
    assert_same_bits([*first.run(inputs), *second.run(inputs)], untuned.run(inputs) * 2)


def test_a_faster_candidate_that_stores_other_bytes_is_not_chosen(gpu_with):
    gpu_with(32768, fastest=128, skips=128)
    assert run_on_gpu(*products(["float pointwise"])).choices == ["plain"]


@SLOW
@pytest.mark.parametrize("name", [*PRODUCTS, "attention"])
def test_a_sound_candidate_passes_that_comparison(gpu_with, name):
    graph, inputs = products([name]) if name in PRODUCTS else attention(6, (37, 900, 16, 20))
    default, *others = candidates_of(graph)
    rival = next(x for x in others if x.group_size not in (0, 1, default.group_size or 64))
    gpu_with(65536, fastest=rival.group_size)
    assert run_on_gpu(graph, inputs).choices[-1] == rival.name


@pytest.mark.parametrize(
    ("group_bytes", "name"), [(16384, "by 32"), pytest.param(1024, "plain", marks=SLOW)]
)
def test_attention_keeps_within_local_memory(gpu_with, group_bytes, name):
    gpu_with(group_bytes, fastest=64)
    assert run_on_gpu(*attention(6, (37, 900, 16, 20))).choices[-1].endswith(name)


@SLOW
def test_a_product_keeps_within_local_memory(gpu_with):
    gpu_with(4096, fastest=128)
    assert run_on_gpu(*products(["float pointwise"])).choices == ["plain"]


@pytest.mark.parametrize("text", ["soon", "-1", "nan", "1e9"])
def test_a_bad_time_for_tuning_is_refused(device, monkeypatch, text):
    monkeypatch.setenv("SAMEBITS_GPU_TUNING", text)
    with pytest.raises(InputError, match="SAMEBITS_GPU_TUNING"):
        GpuExecutable(recipe_of(products(["float pointwise"])[0]))
