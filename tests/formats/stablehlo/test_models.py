"""Networks from Keras, Flax and TensorFlow through every command, with JAX as the oracle.

TensorFlow pins other versions than ours, so SAMEBITS_TENSORFLOW_PYTHON names a Python that has it.
"""

import functools
import os
import re
import subprocess
import sys

import numpy as np
import pytest

import samebits
from samebits.ir.regions import all_nodes
from samebits.loader import Source
from tests.formats.stablehlo.exports import in_jax, normal, run, serialized
from tests.support.checks import assert_floats_agree, assert_same_bits

pytestmark = pytest.mark.slow
TOKENS = np.random.default_rng(0).integers(0, 50, (2, 9), np.int32)


def from_keras(build, x):
    os.environ["KERAS_BACKEND"] = "jax"
    keras = pytest.importorskip("keras")
    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
    given = keras.Input(x.shape[1:] if x.ndim == 4 else (None, *x.shape[2:]), dtype=x.dtype)
    model = keras.Model(given, build(keras.layers, given))
    for at, weight in enumerate(model.weights):  # biases and statistics start as 0 or 1
        if len(weight.shape) == 1:
            weight.assign(weight + 0.1 * normal(*weight.shape, seed=at))
    return lambda x: model(x), x


def keras_cnn(cap=6.0):
    def build(layers, x):
        x = layers.ReLU(cap)(layers.BatchNormalization()(layers.Conv2D(16, 3, 2, "same")(x * 8)))
        y = layers.DepthwiseConv2D(3, padding="same", activation="hard_swish")(x)
        gate = layers.GlobalAveragePooling2D(keepdims=True)(y)
        y = y * layers.Conv2D(16, 1, activation="sigmoid")(gate)
        x = layers.MaxPool2D()(x + layers.BatchNormalization()(layers.Conv2D(16, 1)(y)))
        x = layers.Conv2D(24, 3, activation="relu")(layers.ZeroPadding2D()(x))
        x = layers.Flatten()(layers.AveragePooling2D(3, 2, "same")(x))
        return layers.Dense(10, activation="softmax")(x)

    return from_keras(build, normal(1, 32, 32, 3))


def keras_lstm():
    def build(layers, x):
        x = layers.Bidirectional(layers.LSTM(16, return_sequences=True))(x)
        return layers.Dense(4)(layers.GRU(8)(x))

    return from_keras(build, normal(2, 9, 6))


def keras_transformer():
    def build(layers, tokens):
        x = layers.Embedding(50, 32)(tokens)
        x = layers.LayerNormalization()(
            x + layers.MultiHeadAttention(4, 8)(x, x, use_causal_mask=True)
        )
        x = x + layers.Dense(32)(layers.Dense(64, activation="gelu")(x))
        return layers.Dense(5)(layers.LayerNormalization()(x))

    return from_keras(build, TOKENS)


def flax_transformer():
    nnx = pytest.importorskip("flax.nnx")
    rngs = nnx.Rngs(0)
    embed, norm = nnx.Embed(50, 32, rngs=rngs), nnx.LayerNorm(32, rngs=rngs)
    attention = nnx.MultiHeadAttention(4, 32, decode=False, rngs=rngs)
    up, down = nnx.Linear(32, 64, rngs=rngs), nnx.Linear(64, 32, rngs=rngs)
    last = nnx.RMSNorm(32, rngs=rngs)

    def function(x):
        y = embed(x)
        y += attention(norm(y), mask=nnx.make_causal_mask(x))
        return embed.attend(last(y + down(nnx.gelu(up(y)))))

    return function, TOKENS


made = functools.cache(lambda make: make())
every_model = pytest.mark.parametrize(
    ("make", "free"),
    [
        (keras_cnn, "b, 32, 32, 3"),
        (keras_lstm, "b, t, 6"),
        (keras_transformer, "b, t"),
        (flax_transformer, "b, t"),
    ],
)


@every_model
def test_it_runs_at_any_size_and_agrees_with_its_framework(make, free):
    function, x = made(make)
    model = serialized(function, x, shapes=[free])
    session, larger = samebits.Session(model), np.concatenate([x, x, x])
    for given in (x, larger[:, :5] if "t" in free else larger):
        assert_floats_agree(run(session, given), in_jax(function, given), 1e-5)
    assert_same_bits(run(session, x), run(samebits.Session(model, backend="reference"), x))
    assert_same_bits(run(session, x), run(samebits.Session(serialized(function, x)), x))


@every_model
@pytest.mark.parametrize("suffix", ["tflite", "onnx", "tosa"])
def test_it_converts(make, free, suffix, tmp_path):
    function, x = made(make)
    samebits.convert(serialized(function, x), path := tmp_path / f"model.{suffix}")
    assert_floats_agree(run(samebits.Session(path), x), in_jax(function, x), 1e-5)


def test_the_cnn_quantises_to_a_file_that_is_wholly_on_the_npu(tmp_path):
    pytest.importorskip("ethosu.vela")
    function, x = made(keras_cnn)
    model, path = serialized(function, x, shapes=["b, 32, 32, 3"]), tmp_path / "model.tflite"
    layers = [node.op.name for node in all_nodes(Source(model).model.read({"x": x.shape}))]
    assert (layers.count("Convolution"), layers.count("Add")) == (5, 1)
    samebits.quantize(
        model, path, {"x": normal(32, 32, 32, 3)}, io_type="int8", shapes={"x": x.shape}
    )
    vela = [sys.executable, "-m", "ethosu.vela", path, "--output-dir", tmp_path]
    printed = subprocess.check_output([*vela, "--accelerator-config", "ethos-u55-128"], text=True)
    assert re.search(r"CPU operators = 0 ", printed) and re.search(
        r"NPU operators = [1-9]", printed
    )


def test_diff_clears_a_conversion_and_finds_a_fault_in_one(tmp_path):
    (source := tmp_path / "model.jax").write_bytes(serialized(*made(keras_cnn)))
    samebits.convert(source, right := tmp_path / "right.tflite")
    samebits.convert(serialized(*keras_cnn(cap=None)), wrong := tmp_path / "wrong.tflite")
    assert samebits.diff(source, right).verdict in ("identical", "rounding")
    (finding,) = (x for x in samebits.diff(source, wrong).findings if x.cause != "rounding")
    assert finding.cause == "activation" and "re_lu" in finding.a_tensor
    assert all(line.startswith(__file__) for line in finding.a_source.values()) and finding.a_source


TENSORFLOW = """
import sys
import numpy as np, tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

rng = np.random.default_rng(0)
x, *arrays = (
    rng.standard_normal(shape, np.float32) / 2
    for shape in [(2, 8, 8, 3), (3, 3, 3, 8), (8,), (3, 3, 8, 1), (8, 5)]
)
filters, bias, depthwise, dense = map(tf.Variable, arrays)

@tf.function
def network(x):
    x = tf.nn.relu6(tf.nn.bias_add(tf.nn.conv2d(x, filters, 1, "SAME"), bias))
    x = tf.nn.leaky_relu(tf.nn.depthwise_conv2d(x, depthwise, [1] * 4, "SAME"))
    x = tf.nn.avg_pool2d(tf.nn.max_pool2d(x, 2, 2, "VALID"), 3, 1, "SAME")
    x = tf.reduce_mean(tf.nn.gelu(tf.image.resize(x, (6, 6))), (1, 2)) @ dense
    return tf.nn.softmax(x), tf.argmax(x, 1, tf.int32), *tf.math.top_k(x, 2), tf.cumsum(x, 1)

frozen = convert_variables_to_constants_v2(network.get_concrete_function(x))
text = tf.function(frozen, jit_compile=True).experimental_get_compiler_ir(x)(stage="stablehlo")
open(sys.argv[1] + "/model.mlir", "w").write(text)
np.savez(sys.argv[1] + "/tensors.npz", x, *network(x))
"""


def test_a_tensorflow_function_runs_and_converts(tmp_path):
    if not (python := os.environ.get("SAMEBITS_TENSORFLOW_PYTHON")):
        pytest.skip("needs SAMEBITS_TENSORFLOW_PYTHON")
    (script := tmp_path / "export.py").write_text(TENSORFLOW)
    subprocess.run([python, script, tmp_path], check=True)
    x, *expected = np.load(tmp_path / "tensors.npz").values()
    source = tmp_path / "model.mlir"
    layers = {node.op.name for node in Source(source).model.read().nodes}
    assert layers >= {"LeakyRelu", "MaxPooling", "AveragePooling", "Gelu", "Mean", "Softmax"}
    for path in (source, tmp_path / "model.tflite", tmp_path / "model.tosa"):
        if path != source:
            samebits.convert(source, path)
        assert_floats_agree(run(samebits.Session(path), x), expected, 1e-5)
