"""Each spelling of a decoder's attention, with sizes that vary."""

import numpy as np
import pytest

import samebits
from samebits import Session
from samebits.codegen.cpu.isa import GENERIC
from samebits.codegen.cpu.target import CpuTarget
from samebits.codegen.program import build_program
from samebits.loader import Source
from samebits.tosa import elementwise
from tests.support.checks import assert_floats_agree, assert_same_bits
from tests.support.marks import slow_except
from tests.support.onnx_models import onnx_model

HEADS, GROUPS, SIZE, LENGTH = 4, 2, 16, 83
_SIGNATURE = """(float[n,t,64] q, float[n,t,32] k, float[n,t,32] v, float[n,2,p,16] past_k,
    float[n,2,p,16] past_v, int32[n,total] mask) => (float[n,t,64] y, keys, values)"""
_PLAIN = """
    qs = Reshape(q, split)  ks = Reshape(k, split)  vs = Reshape(v, split)
    qh = Transpose<perm=[0,2,1,3]>(qs)  kh = Transpose<perm=[0,2,1,3]>(ks)
    vh = Transpose<perm=[0,2,1,3]>(vs)
    keys = Concat<axis=2>(past_k, kh)  values = Concat<axis=2>(past_v, vh)
    k5 = Unsqueeze(keys, two)  k2 = Expand(k5, twice)  kall = Reshape(k2, heads)
    v5 = Unsqueeze(values, two)  v2 = Expand(v5, twice)  vall = Reshape(v2, heads)
    kt = Transpose<perm=[0,1,3,2]>(kall)
    sizes = Shape(keys)  stop = Gather(sizes, axis)  before = Shape(past_k)
    start = Gather(before, axis)  columns = Range(zero, stop, unit)  line = Range(start, stop, unit)
    rows = Unsqueeze(line, one)  causal = LessOrEqual(columns, rows)
    flags = Cast<to=9>(mask)  real = Unsqueeze(flags, middle)
"""
_MERGE = "mixed = MatMul(weights, vall)  by_row = Transpose<perm=[0,2,1,3]>(mixed)"
_MERGE += "  y = Reshape(by_row, merged)"
SPELLINGS = {
    "GroupQueryAttention": """
        count = ReduceSum<keepdims=0>(mask, one)  last = Sub(count, unit32)
        sizes = Shape(mask)  stop = Gather(sizes, unit)  total = Cast<to=6>(stop)
        y, keys, values = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2>(
            q, k, v, past_k, past_v, last, total)""",
    "Attention": f"""{_PLAIN.split("keys =")[0]}
        flags = Cast<to=9>(mask)  real = Unsqueeze(flags, middle)
        sizes = Shape<start=1, end=2>(q)  by_query = Concat<axis=0>(sizes, one)
        all = Expand(real, by_query)
        mixed, keys, values = Attention<is_causal=1>(qh, kh, vh, all, past_k, past_v)
        by_row = Transpose<perm=[0,2,1,3]>(mixed)  y = Reshape(by_row, merged)""",
    "PyTorch": f"""{_PLAIN}
        visible = And(causal, real)  bias = Where(visible, nothing, never)
        qm = Mul(qh, half)  km = Mul(kt, half)  scores = MatMul(qm, km)  biased = Add(scores, bias)
        soft = Softmax(biased)  blind = IsNaN(soft)  weights = Where(blind, nothing, soft)
        {_MERGE}""",
    "GPT-2": f"""{_PLAIN}
        scores = MatMul(qh, kt)  scaled = Div(scores, four)  earlier = Where(causal, scaled, lowest)
        bias = Where(real, nothing, lowest)  biased = Add(earlier, bias)  weights = Softmax(biased)
        {_MERGE}""",
}
_CONSTANTS = {
    "split": [0, 0, -1, SIZE], "heads": [0, HEADS, -1, SIZE], "merged": [0, 0, -1],
    "twice": [1, 1, 2, 1, 1], "middle": [1, 2], "one": [1], "two": [2],
    "zero": 0, "unit": 1, "axis": 2, "unit32": np.int32(1),
    "nothing": np.float32(0), "half": np.float32(0.5), "four": np.float32(4),
    "never": np.float32(-np.inf), "lowest": np.finfo("f").min,
}  # fmt: skip
_RNG = np.random.default_rng(0)
Q, K, V = (_RNG.standard_normal((1, LENGTH, n * SIZE), "f") for n in (HEADS, GROUPS, GROUPS))


def model(spelling):
    return onnx_model(f"{_SIGNATURE} {{ {SPELLINGS[spelling]} }}", 23, **_CONSTANTS)


def inputs(q, k, v, past=None, mask=None):
    past = past or [np.zeros((len(q), GROUPS, 0, SIZE), "f")] * 2
    ones = np.ones((len(q), past[0].shape[2] + q.shape[1]), np.int32)
    given = q, k, v, *past, ones if mask is None else mask
    return dict(zip(["q", "k", "v", "past_k", "past_v", "mask"], given))


def in_chunks(session, cuts):
    results, past = [], None
    for parts in zip(*(np.split(x, cuts, 1) for x in (Q, K, V))):
        y, *past = session.run(inputs(*parts, past)).values()
        results.append(y)
    return np.concatenate(results, 1)


@pytest.fixture(scope="module", params=SPELLINGS)
def spelling(request):
    return request.param


@pytest.fixture(scope="module")
def session(spelling):
    return Session(model(spelling), backend="reference")


def test_onnx_runtime_agrees(spelling, session):
    onnxruntime = pytest.importorskip("onnxruntime")
    theirs = onnxruntime.InferenceSession(model(spelling)).run(None, inputs(Q, K, V))
    assert_floats_agree(list(session.run(inputs(Q, K, V)).values()), theirs)


def test_chunks_and_single_tokens_give_the_bytes_of_the_whole_prompt(session):
    assert_same_bits([in_chunks(session, [30, 31, 70])], [in_chunks(session, [])])


@pytest.mark.parametrize("name", slow_except(["PyTorch"], SPELLINGS))
def test_so_do_they_when_compiled(name):
    whole = in_chunks(Session(model(name), backend="reference"), [])
    chunks = in_chunks(Session(model(name), backend="cpu"), [3, 20, *range(60, LENGTH)])
    assert_same_bits([chunks], [whole])


def test_padding_changes_nothing_even_if_it_holds_nan(spelling, session):
    """GroupQueryAttention takes lengths, so only its right side can be padded."""
    short = 50
    alone = session.run(inputs(Q[:, :short], K[:, :short], V[:, :short]))["y"]
    for before in [0] if spelling == "GroupQueryAttention" else [0, 7, LENGTH - short]:
        padding = (0, 0), (before, LENGTH - short - before), (0, 0)
        padded = (np.pad(x[:, :short], padding, constant_values=np.nan) for x in (Q, K, V))
        batch = [np.concatenate(pair) for pair in zip(padded, (Q, K, V))]
        mask = ~np.isnan(batch[0][..., 0])
        y = session.run(inputs(*batch, mask=mask.astype(np.int32)))["y"]
        assert_same_bits([y[:1, before : before + short]], [alone])


def test_a_later_nan_does_not_reach_earlier_rows(session):
    k, v = K.copy(), V.copy()
    k[:, 40], v[:, 41] = np.nan, np.inf
    y = session.run(inputs(Q, k, v))["y"]
    assert_same_bits([y[:, :40]], [session.run(inputs(Q, K, V))["y"][:, :40]])


def test_memory_does_not_grow_with_the_scores(spelling):
    length, source = 2048, Source(model(spelling))
    given = inputs(*(np.zeros((1, length, x.shape[2]), "f") for x in (Q, K, V)))
    graph = source.to_tosa(source.model.read({name: x.shape for name, x in given.items()}))
    program = build_program(graph, CpuTarget(GENERIC))
    assert program.weights.size + program.arena_size + program.scratch_size < length * length


@pytest.mark.parametrize("suffix", [".tosa", pytest.param(".tflite", marks=pytest.mark.slow)])
def test_a_large_causal_mask_converts(suffix, tmp_path, monkeypatch):
    monkeypatch.setattr(elementwise, "_LARGE_MASK", 0)
    graph = "(float[1,1,70,4] x) => (float[1,1,70,4] y) { y = Attention<is_causal=1>(x, x, x) }"
    source, converted = tmp_path / "source.onnx", tmp_path / f"converted{suffix}"
    source.write_bytes(onnx_model(graph, 23))
    samebits.convert(source, converted)
    x = {"x": Q[:, None, :70, :4]}
    found, expected = (Session(path, backend="reference").run(x) for path in (converted, source))
    assert_same_bits([*found.values()], [*expected.values()])
