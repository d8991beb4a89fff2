"""ONNX models whose outputs are meant to be passed back as inputs, and runs of each."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tests.support.onnx_models import onnx_model


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("f4")


class FedBack(NamedTuple):
    """`first` gives the state to pass by hand, and `step` the other inputs of one run."""

    model: bytes
    state: dict[str, str]
    first: Callable[[int], dict[str, np.ndarray]]  # from the batch
    step: Callable[[int, int, int], dict[str, np.ndarray]]  # batch, past length, new length

    def runs(self, batch, counts):
        return [self.step(batch, sum(counts[:at]), count) for at, count in enumerate(counts)]

    def by_hand(self, run, batch, counts):
        """The outputs of each run, and the last state."""
        state, results = self.first(batch), []
        for inputs in self.runs(batch, counts):
            outputs = run(inputs | state)
            new = {name: outputs.pop(output) for name, output in self.state.items()}
            state = {name: y if len(y) else state[name] for name, y in new.items()}
            results.append(outputs)
        return results, state


def _tokens(batch, past, count):
    ids = np.random.default_rng(past).integers(0, 11, (batch, count))
    return {"ids": ids, "mask": np.ones((batch, past + count), "i8")}


def _empty_cache(batch):
    return {name: np.zeros((batch, 2, 0, 16), "f4") for name in ("past.key", "past.value")}


_CACHE = {"past.key": "present.key", "past.value": "present.value"}

GROUP_QUERY = FedBack(
    onnx_model(
        """(int64[b, s] ids, int64[b, t] mask,
            float[b, 2, p, d] "past.key", float[b, 2, p, d] "past.value")
        => (float[b, s, 64] y, float[b, 2, t, d] "present.key", float[b, 2, t, d] "present.value") {
            lengths = ReduceSum <keepdims = 0> (mask, ones)
            last = Sub(lengths, one)
            last32 = Cast <to = 6> (last)
            shape = Shape(mask)
            total = Gather(shape, one)
            total32 = Cast <to = 6> (total)
            x = Gather(table, ids)
            y, "present.key", "present.value" = com.microsoft.GroupQueryAttention
                <num_heads = 4, kv_num_heads = 2, do_rotary = 1>
                (x, , , "past.key", "past.value", last32, total32, cos, sin)
        }""",
        table=floats(11, 128),
        one=1,
        ones=[1],
        cos=np.cos(floats(400, 8)),
        sin=np.sin(floats(400, 8)),
    ),
    _CACHE,
    _empty_cache,
    _tokens,
)

CONCAT = FedBack(
    onnx_model(
        """(int64[b, s] ids, int64[b, t] mask,
            float[b, 2, p, 16] "past.key", float[b, 2, p, 16] "past.value")
        => (float[b, 2, s, 16] y,
            float[b, 2, t, 16] "present.key", float[b, 2, t, 16] "present.value") {
            x = Gather(table, ids)
            heads = Transpose <perm = [0, 2, 1, 3]> (x)
            q, k, v = Split <axis = 1, num_outputs = 3> (heads)
            "present.key" = Concat <axis = 2> ("past.key", k)
            "present.value" = Concat <axis = 2> ("past.value", v)
            keys = Transpose <perm = [0, 1, 3, 2]> ("present.key")
            scores = MatMul(q, keys)
            seen = Cast <to = 1> (mask)
            bias = Unsqueeze(seen, middle)
            biased = Add(scores, bias)
            weights = Softmax(biased)
            y = MatMul(weights, "present.value")
        }""",
        table=floats(11, 6, 16),
        middle=[1, 2],
    ),
    _CACHE,
    _empty_cache,
    _tokens,
)


def _frames(batch, past, count):
    return {"x": floats(batch, past + count, 4)[:, past:]}


RECURRENT = FedBack(
    onnx_model(
        """(float[?, ?, 4] x, float[1, ?, 3] h) => (float[?, 1, ?, 3] y, float[1, ?, 3] next) {
            steps = Transpose <perm = [1, 0, 2]> (x)
            y, next = GRU <hidden_size = 3> (steps, w, r, , , h)
        }""",
        w=floats(1, 9, 4),
        r=floats(1, 9, 3),
    ),
    {"h": "next"},
    lambda batch: {"h": np.zeros((1, batch, 3), "f4")},
    _frames,
)

WINDOW = FedBack(
    onnx_model(
        """(float[b, s, 4] x, float[?, ?, 4] window, int64[1] seen, float[b, 2, 4] tail)
        => (float[b, 1, 4] y, float[?, ?, 4] slid, int64[1] counted, float[b, 2, 4] kept) {
            joined = Concat <axis = 1> (window, x)
            slid = Slice(joined, minus_five, end, one)
            longer = Concat <axis = 1> (tail, x)
            kept = Slice(longer, minus_two, end, one)
            counted = Add(seen, one)
            factor = Cast <to = 1> (seen)
            sum = ReduceSum(joined, one)
            other = ReduceSum(longer, one)
            scaled = Mul(sum, factor)
            y = Add(scaled, other)
        }""",
        one=[1],
        minus_two=[-2],
        minus_five=[-5],
        end=[2**62],
    ),
    {"window": "slid", "seen": "counted", "tail": "kept"},
    lambda batch: {
        "window": np.zeros((batch, 0, 4), "f4"),
        "seen": np.zeros(1, "i8"),
        "tail": np.zeros((batch, 2, 4), "f4"),
    },
    _frames,
)

# As Optimum merges a decoder with and without a past: the encoder's cache is made in the first run.
MERGED = FedBack(
    onnx_model(
        """(float[b, s, 4] x, bool[1] use_cache, float[b, p, 4] own, float[b, e, 4] cross)
        => (float[b, 1, 4] y, float[b, t, 4] new_own, float[b, e, 4] new_cross) {
            y, new_own, new_cross = If(use_cache) <
                then_branch = later () => (y1, own1, cross1) {
                    own1 = Concat <axis = 1> (own, x)
                    a = ReduceSum(own1, one)
                    c = ReduceMax(cross, one)
                    y1 = Mul(a, c)
                    cross1 = Identity(nothing)
                },
                else_branch = first () => (y0, own0, cross0) {
                    own0 = Identity(x)
                    cross0 = Concat <axis = 1> (x, x)
                    y0 = ReduceSum(x, one)
                }>
        }""",
        one=[1],
        nothing=np.zeros((0, 1, 4), "f4"),
    ),
    {"own": "new_own", "cross": "new_cross"},
    lambda batch: {name: np.zeros((batch, 0, 4), "f4") for name in ("own", "cross")},
    lambda batch, past, count: _frames(batch, past, count) | {"use_cache": np.array([past > 0])},
)

SCATTER = FedBack(
    onnx_model(
        """(float[s, 4] x, int64[s, 1] rows, int64[1] pick, float[64, 4] cache)
        => (float[1, 4] y, float[1, 4] picked, float[64, 4] filled) {
            filled = ScatterND <reduction = "add"> (cache, rows, x)
            y = ReduceSum(filled, zero)
            picked = Gather(filled, pick)
        }""",
        zero=[0],
    ),
    {"cache": "filled"},
    lambda _: {"cache": np.zeros((64, 4), "f4")},
    lambda _, past, count: {
        "x": _frames(1, past, count)["x"][0],
        "rows": np.arange(past, past + count)[:, None] % 64,
        "pick": np.array([past % 64]),
    },
)

STRIDED = FedBack(
    onnx_model(
        """(float[s, 16] x, float[p, 16] past) => (float[h, t] y, float[t, 16] present) {
            halved = Slice(x, zero, end, zero, two)
            present = Concat <axis = 0> (past, halved)
            keys = Transpose(present)
            y = MatMul(halved, keys)
        }""",
        zero=[0],
        two=[2],
        end=[2**62],
    ),
    {"past": "present"},
    lambda _: {"past": np.zeros((0, 16), "f4")},
    lambda _, past, count: {"x": floats(past + count, 16)[past:]},
)

CASES = {
    "group query": GROUP_QUERY,
    "concat": CONCAT,
    "recurrent": RECURRENT,
    "window": WINDOW,
    "merged": MERGED,
    "scatter": SCATTER,
}
