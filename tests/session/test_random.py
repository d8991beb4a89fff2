"""Random operators: the generator, the distributions, and which draws are new."""

import math

import numpy as np
import pytest

import samebits
from samebits import InputError, Session, UnsupportedError, tosa
from tests.support import tflite_models as tflite
from tests.support.checks import assert_same_bits
from tests.support.onnx_models import onnx_model

COUNT = 20_000
LOGITS = np.float32([[0, 1, -np.inf, 2], [100, 100, 100, -np.inf]])
NOISY = onnx_model("(float[n] x) => (float[n] y) { z = RandomNormalLike(x) y = Add(x, z) }")


def draw(model, **inputs):
    return list(Session(model, backend="reference").run(inputs).values())


def test_the_known_answers_of_random123():
    vectors = [  # counter, key and result, from its file kat_vectors
        "00000000 00000000 00000000 00000000 6b200159 99ba4efe",
        "ffffffff ffffffff ffffffff ffffffff 1cb996fc bb002be7",
        "243f6a88 85a308d3 13198a2e 03707344 c4923a9c 483df7a0",
    ]
    words = np.array([[int(word, 16) for word in line.split()] for line in vectors], "<u4")
    counter, key, expected = words.view("<i8").T
    assert_same_bits(tosa.threefry.run(key, counter), [expected.copy()])


def assert_follows(samples, cdf):
    """Kolmogorov's test at the 0.1% level, and no correlation between neighbours."""
    levels = np.array([cdf(x) for x in np.sort(samples).tolist()])
    assert np.abs(levels - (np.arange(COUNT) + 0.5) / COUNT).max() < 1.95 / math.sqrt(COUNT)
    assert abs(np.corrcoef(samples[1:], samples[:-1])[0, 1]) < 3.3 / math.sqrt(COUNT)


def assert_shares(samples, expected):
    """Within four standard deviations, and so exactly for an impossible class."""
    shares = np.bincount(samples.astype(int), minlength=len(expected)) / COUNT
    assert np.all(np.abs(shares - expected) <= 4 * np.sqrt(expected * (1 - expected) / COUNT))


def assert_softmax(classes):
    weights = np.exp(LOGITS.astype(float))
    for row, expected in zip(classes, weights / weights.sum(1, keepdims=True), strict=True):
        assert_shares(row, expected)


def normal_cdf(x):
    return (1 + math.erf(x / math.sqrt(2))) / 2


@pytest.mark.parametrize(("name", "code"), [("float", 1), ("float16", 10), ("double", 11)])
def test_onnx_distributions(name, code):
    uniform, normal = draw(
        onnx_model(f"""() => ({name}[{COUNT}] u, {name}[{COUNT}] n) {{
            u = RandomUniform<shape = [{COUNT}], dtype = {code}, low = -1.0, high = 3.0>()
            n = RandomNormal<shape = [{COUNT}], dtype = {code}, mean = 1.0, scale = 2.0>() }}""")
    )
    assert uniform.min() >= -1 and uniform.max() < 3
    assert_follows(uniform, lambda x: (x + 1) / 4)
    assert_follows(normal, lambda x: normal_cdf((x - 1) / 2))


def test_onnx_choices():
    model = onnx_model(f"""(float[2,4] logits, float[n] p, bool training)
        => (int32[2,n] classes, float[n] ones, float[n] y, bool[n] kept) {{
        classes = Multinomial<sample_size = {COUNT}>(logits)
        ones = Bernoulli(p)
        ratio = Constant<value = float {{0.75}}>()
        y, kept = Dropout(p, ratio, training) }}""")
    p = np.full(COUNT, 0.125, np.float32)
    classes, ones, y, kept = draw(model, logits=LOGITS, p=p, training=True)
    assert_softmax(classes)
    assert_shares(ones, np.array([0.875, 0.125]))
    assert_shares(kept, np.array([0.75, 0.25]))
    assert np.array_equal(y, kept / 2)
    assert np.array_equal(draw(model, logits=LOGITS, p=p, training=False)[2], p)


def test_tflite_distributions_and_seeds():
    model = tflite.tflite_model(
        tflite.op("RANDOM_UNIFORM", [[COUNT]], tflite.tensor("float32", [COUNT]), seed=3),
        tflite.op("RANDOM_STANDARD_NORMAL", [[COUNT]], tflite.tensor("float32", [COUNT])),
        tflite.op("MULTINOMIAL", [LOGITS, COUNT], tflite.tensor("int64", [2, COUNT])),
    )
    reference, cpu = (Session(model, backend=name, seed=7) for name in ("reference", "cpu"))
    uniform, normal, classes = first = list(reference.run({}).values())
    assert_follows(uniform, float)
    assert_follows(normal, normal_cdf)
    assert_softmax(classes)
    assert_same_bits(list(cpu.run({}).values()), first)
    for others in (cpu.run({}).values(), draw(model)):
        assert not any(map(np.array_equal, first, others))


def test_runs_draw_new_numbers_until_a_reset_on_any_back_end():
    def runs(session):
        return [session.run({"x": np.zeros(n, np.float32)})["y"] for n in (37, 37, 0, 1, 100)]

    session = Session(NOISY, seed=2**64 - 1)
    first = runs(session)
    assert len(np.unique(np.concatenate(first))) == 175
    session.reset()
    assert_same_bits(runs(session), first)
    assert_same_bits(runs(Session(NOISY, backend="reference", seed=2**64 - 1)), first)
    assert_same_bits(runs(Session(NOISY)), runs(Session(NOISY, backend="reference", seed=0)))
    assert not np.isin(runs(Session(NOISY))[0], first[0]).any()


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_each_node_and_iteration_draws_its_own(backend):
    body = "{ go = Identity(c) y = RandomUniform<shape = [2]>() }"
    loop = f"Loop<body = b (int64 i, bool c) => (bool go, float[2] y) {body}>(three, )"
    model = onnx_model(
        f"""(float[3,2] x) => (float[3,2] a, float[3,2] b, float[3,2] s, float[3,3,2] nested) {{
        a = {loop}
        b = {loop}
        s = Scan<num_scan_inputs = 1, body = b (float[2] r) => (float[2] y) {{
            y = RandomUniformLike(r) }}>(x)
        nested = Scan<num_scan_inputs = 1, body = b (float[2] r) => (float[3,2] z) {{
            z = {loop} }}>(x) }}""".replace("(three, )", '(three, "")'),
        three=np.int64(3),
    )
    outputs = Session(model, backend=backend).run({"x": np.zeros((3, 2), np.float32)})
    assert len(np.unique(np.concatenate(list(outputs.values()), None))) == 36


@pytest.mark.parametrize("seed", [-1, 2**64, 0.5, None])
def test_a_bad_seed_is_refused(seed):
    with pytest.raises(InputError, match="the seed is"):
        Session(NOISY, seed=seed)


def test_commands_that_compare_runtimes_say_why_they_cannot(tmp_path):
    path, x = tmp_path / "noisy.onnx", np.ones(4, np.float32)
    path.write_bytes(NOISY)
    for command in (
        lambda: samebits.convert(path, tmp_path / "y.tflite"),
        lambda: samebits.quantize(path, tmp_path / "y.onnx", data={"x": x[None]}),
        lambda: samebits.diff(f"{path}@onnxruntime", inputs={"x": x}),
    ):
        with pytest.raises(UnsupportedError, match="draws random numbers at 'z'"):
            command()
