"""Real models against ONNX Runtime, on `cpu`. `reference` must give the same bytes."""

import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from samebits import Session
from samebits.loader import Source
from samebits.runners.onnxruntime import NO_PAIR_SATURATION, OnnxRuntime
from tests.formats.onnx.nodes import floats, integers
from tests.support import corpus
from tests.support.checks import assert_floats_agree, assert_outputs_agree, assert_same_bits
from tests.support.onnx_models import FUSE_INT8

slow = pytest.mark.slow


def check(path, inputs, factor, config=None):
    """A factor of 0 demands ONNX Runtime's own bits."""
    found = list(Session(path, threads=1).run(inputs).values())
    expected = OnnxRuntime(path, config=config).run(inputs)
    assert_floats_agree(found, expected, factor) if factor else assert_same_bits(found, expected)
    assert_same_bits(found, list(Session(path, backend="reference").run(inputs).values()))


# In one, float16 overflows where the specification lets it, while ONNX Runtime computes in float32.
@pytest.mark.parametrize("name", corpus.onnx_cases(but={"float16-rms-norm"}))
@pytest.mark.parametrize("backend", ["reference", pytest.param("cpu", marks=slow)])
def test_cases_that_other_tools_get_wrong(backend, name):
    folder = corpus.shared("cases") / name
    inputs, expected = (dict(np.load(folder / f"{x}.npz")) for x in ("input", "expected"))
    found = Session(folder / "model.onnx", backend=backend).run(inputs)
    assert list(found) == list(expected)
    assert_outputs_agree(found.values(), expected.values())


def picture(info, brightest):
    """A person with a face, since noise gives a detector nothing to find."""
    _, channels, *sizes = (
        size if isinstance(size, int) and size > 0 else 96 for size in info.shape
    )
    image = Image.open(corpus.shared("models/inputs/astronaut.png")).resize(sizes[::-1])
    pixels = np.asarray(image).transpose(2, 0, 1)[None, :channels]
    return (pixels / 255 * brightest).astype(info.dtype)


# With pair saturation off, ONNX Runtime refuses the int8 operators of micro_kws_qop_int8.
@pytest.mark.parametrize(
    ("name", "factor", "config"),
    [
        ("micro_kws_float", 1e-4, None),
        ("micro_kws_qdq_int8", 0, FUSE_INT8),
        ("micro_kws_qop_int8", 0, FUSE_INT8),
        ("mnist_dynamic_uint8", 2e-2, NO_PAIR_SATURATION),
        ("mnist_opset8", 1e-4, None),
        pytest.param("mobilenet_v2_224_float", 1e-4, None, marks=slow),
        pytest.param("mobilenet_v2_224_qdq_int8", 0, FUSE_INT8, marks=slow),
        pytest.param("resnet18_224_qdq_int8", 0, FUSE_INT8, marks=slow),
        pytest.param("shufflenet_v2_qop_int8", 0, NO_PAIR_SATURATION, marks=slow),
        pytest.param("squeezenet_fp16_opset7", 1e-2, None, marks=slow),
        pytest.param("ppocr_v2_cls", 1e-4, None, marks=slow),
        pytest.param("ppocr_v4_det", 1e-4, None, marks=slow),
        pytest.param("ultraface_rfb_320_opset9", 1e-4, None, marks=slow),
        pytest.param("yunet_n_320", 1e-4, None, marks=slow),
        pytest.param("yunet_n_dynamic", 1e-4, None, marks=slow),
        pytest.param("super_resolution_opset10", 1e-4, None, marks=slow),
    ],
)
def test_model(name, factor, config):
    (info,) = Source(path := corpus.model(name)).model.inputs
    if len(info.shape) == 4:
        x = picture(info, 255 if name.startswith("yunet") else 1)
    else:
        x = floats(1, *info.shape[1:])
    check(path, {info.name: x}, factor, config)


@pytest.mark.parametrize(("rate", "samples"), [(16000, 576), pytest.param(8000, 288, marks=slow)])
def test_silero_vad(rate, samples):
    inputs = {"input": floats(1, samples), "state": floats(2, 1, 128), "sr": np.array(rate)}
    check(corpus.model("silero_vad"), inputs, 1e-4)


@slow
@pytest.mark.parametrize(("name", "factor"), [("model", 1e-4), ("model_quantized", 1e-1)])
def test_minilm(name, factor):
    if "SAMEBITS_MINILM" not in os.environ:
        pytest.skip("set SAMEBITS_MINILM to a copy of Xenova/all-MiniLM-L6-v2")
    mask = np.array([[1] * 6, [1] * 4 + [0] * 2])
    ids = integers(np.int64, 2, 6, low=1000, high=30000)
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * mask}
    check(
        Path(os.environ["SAMEBITS_MINILM"], "onnx", f"{name}.onnx"),
        inputs,
        factor,
        NO_PAIR_SATURATION,
    )
