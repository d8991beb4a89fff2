"""Whole quantised models under each profile, against the runtime that it reproduces."""

import numpy as np
import pytest
from PIL import Image

import samebits
from samebits.inputs.files import random_inputs
from samebits.loader import Source
from samebits.tosa import Rescale
from tests.layers.test_tflite_kernels import PROFILES, runtime
from tests.support import corpus
from tests.support.checks import assert_same_bits
from tests.support.marks import slow_case

SMALL = ["ad_int8", "kws_int8", "resnet8_int8", "ds_cnn_s_int16x8", "mobilenet_v1_025_128_uint8"]
LARGE = [
    "vww_int8",
    "ssd_mobilenet_v3_int8",
    "mobilenet_v2_224_torch_int8",
    "deeplabv3_mnv2_dm05_uint8",
]


@pytest.mark.parametrize("numerics", PROFILES)
@pytest.mark.parametrize("name", [*SMALL, *map(slow_case, LARGE)])
def test_same_bits_as_the_runtime(name, numerics):
    model = corpus.model(name).read_bytes()
    session = samebits.Session(model, backend="reference", numerics=numerics)
    peer = runtime(model, numerics, micro_has_it="uint8" not in name)
    for seed in range(2):
        inputs = random_inputs(session.inputs, seed)
        if name.startswith("deeplab"):  # noise is all background to it
            picture = Image.open(corpus.shared("models/inputs/astronaut.png")).convert("RGB")
            inputs = {
                k: np.array(picture.rotate(90 * seed).resize(x.shape[1:3]))[None]
                for k, x in inputs.items()
            }
        expected = peer.run(inputs)
        assert np.ptp(expected[0].astype(int)) > 0
        assert_same_bits(list(session.run(inputs).values()), expected)


@pytest.mark.parametrize(
    "name",
    ["resnet8_int8", "ssd_mobilenet_v3_int8", "micro_kws_qop_int8", "shufflenet_v2_qop_int8"],
)
def test_tosa_profile_rounds_once_and_keeps_floats_at_the_ends(name):
    source = Source(corpus.model(name), "tosa")
    shapes = {x.name: x.shape for x in source.model.inputs}
    shapes = {k: tuple(n if isinstance(n, int) else 1 for n in s) for k, s in shapes.items()}
    graph = source.to_tosa(source.model.read(shapes, {}))
    assert not any(isinstance(n.op, Rescale) and n.op.double_round for n in graph.nodes)
    types = [[x.dtype for x in (*node.inputs, *node.outputs)] for node in graph.nodes]
    in_floats = np.array([any(dtype.is_float for dtype in each) for each in types])
    assert np.count_nonzero(np.diff(in_floats)) <= 2
