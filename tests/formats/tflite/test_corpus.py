"""Every TFLite model of the corpus, against its home runtime."""

import numpy as np
import pytest
from PIL import Image

from samebits import Session
from tests.formats.tflite.oracles import assert_agree, feeds, ours, theirs
from tests.support import corpus
from tests.support.checks import assert_same_bits
from tests.support.marks import slow_except

SMALL = {
    "ad_float": "micro",
    "ad_int8": "micro",
    "ds_cnn_s_int16x8": "micro",
    "dtln_lstm_int8": "micro",
    "kws_hybrid": "litert-ref",
    "kws_int8": "micro",
    "micro_speech_int8": "micro",
    "mnist_lstm_float": "micro",
    "mnist_lstm_int8": "micro",
}
LARGE = {
    "blazeface_short_fp16": "litert-ref",
    "deeplabv3_mnv2_dm05_uint8": "litert-ref",
    "esrgan_hybrid": "litert-ref",
    "mobilenet_v1_025_128_uint8": "litert-ref",
    "mobilenet_v2_224_int8": "micro",
    "mobilenet_v2_224_torch_int8": "micro",
    "person_detect_int8": "micro",
    "person_detect_int8_fixed": "micro",
    "resnet8_float": "micro",
    "resnet8_int8": "micro",
    "selfie_segmentation_fp16": "litert",
    "ssd_mobilenet_v3_int8": "micro",
    "vww_float": "micro",
    "vww_int8": "micro",
}
HOMES = SMALL | LARGE
QUICK = ("dtln_lstm_int8", "kws_int8", "mnist_lstm_float")


def picture(info):
    """Noise makes a detector or a segmenter say nothing, so these get a photograph too."""
    planar = info.shape[1] == 3
    height, width = info.shape[2:] if planar else info.shape[1:3]
    photo = Image.open(corpus.shared("models/inputs/astronaut.png")).resize((width, height))
    pixels = np.atleast_3d(photo.convert("L" if info.shape[3] == 1 else "RGB"))[None].astype(int)
    pixels = pixels / 255 if info.dtype.kind == "f" else pixels + np.iinfo(info.dtype).min
    return (pixels.transpose(0, 3, 1, 2) if planar else pixels).astype(info.dtype)


@pytest.mark.parametrize("name", slow_except(QUICK, HOMES))
def test_model_agrees_with_its_home_runtime(name):
    model = corpus.model(name).read_bytes()
    runs = feeds(model, 4 if name in SMALL else 1)
    if name in LARGE:
        (info,) = Session(model, backend="reference").inputs
        runs.append({info.name: picture(info)})
    found = ours(model, runs, backend="cpu")
    assert_agree(found, theirs(HOMES[name], model, runs), 1e-2 if "hybrid" in name else 1e-4)
    assert_same_bits(found, ours(model, runs))


def test_no_model_is_left_out():
    assert {path.stem for path in corpus.shared("models/tflite").iterdir()} == set(HOMES)
