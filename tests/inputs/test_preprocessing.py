"""Images and arrays of pixels become the same tensor in every command, or are refused."""

import re
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from samebits import InputError, Preprocessing
from samebits.inputs.decoding import ImageFile
from samebits.inputs.images import in_input_type
from samebits.ir import DType, Quantization, TensorInfo
from tests.support.command import samebits
from tests.support.onnx_models import onnx_model

PIXELS = np.arange(30, dtype="u1").reshape(2, 5, 3) * 8
BYTES = PIXELS.transpose(2, 0, 1)[None]
MEAN, STD = (
    np.reshape([0.485, 0.456, 0.406], (3, 1, 1)),
    np.reshape([0.229, 0.224, 0.225], (3, 1, 1)),
)
IMAGENET = "--mean 0.485,0.456,0.406 --std 0.229,0.224,0.225"
ROUNDING = {"rtol": 0, "atol": 2e-5}  # of float32, for values up to 255


def write_model(shape, name="model.onnx", operator="Identity"):
    Path(name).write_bytes(
        onnx_model(f"(float{shape} x) => (float{shape} y) {{y = {operator}(x)}}")
    )


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model([1, 3, 2, 5])
    Image.fromarray(PIXELS).save("in.png")
    np.save("bytes.npy", BYTES)
    np.save("floats.npy", np.float32(BYTES / 255))


def run(line):
    return samebits("run", "model.onnx", "--backend", "reference", "-o", "out.npz", *line.split())


def fed_by_run(file, options=""):
    done = run(f"--input {file} {options}")
    assert done.status == 0, done.stderr
    return np.load("out.npz")["y"]


def fed_by_eval(file, options=""):
    write_model([1, 3, 2, 5], "other.onnx", "Exp")
    Path("data").mkdir()
    Path("data", file).write_bytes(Path(file).read_bytes())
    line = (
        f"eval model.onnx@reference other.onnx@reference --data data --save-worst worst {options}"
    )
    assert samebits(*line.split()).status == 0
    return np.load(next(Path("worst").iterdir()))["x"]


@pytest.mark.parametrize("file", ["in.png", "bytes.npy"])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--std 255", BYTES / 255),
        ("--mean 127.5 --std 127.5", BYTES / 127.5 - 1),
        ("--mean 104 --std 1", BYTES - 104.0),
        ("--mean 0 --std 1", BYTES / 255),
        (IMAGENET, (BYTES / 255 - MEAN) / STD),
        ("--scale 1/127.5 --mean 1", BYTES / 127.5 - 1),
        ("--scale 1 --bgr --mean 1,2,3", BYTES[:, ::-1] - np.reshape([1, 2, 3], (3, 1, 1))),
    ],
)
def test_run_and_eval_prepare_images_and_arrays_alike(file, options, expected):
    found = fed_by_run(file, options)
    np.testing.assert_allclose(found, expected, **ROUNDING)
    assert found.tobytes() == fed_by_eval(file, options).tobytes()


@pytest.mark.parametrize("fed", [fed_by_run, fed_by_eval])
def test_blue_first_only_reorders_floats(fed):
    assert np.array_equal(fed("floats.npy", "--bgr"), np.load("floats.npy")[:, ::-1])


@pytest.mark.parametrize(
    ("file", "mean", "std"),
    [("in.png", 0.5, 2), ("in.png", 1.01, 1), ("bytes.npy", 0.5, 255), ("floats.npy", 0.5, 0.5)],
)
def test_a_unit_in_doubt_is_refused_with_both_scales(file, mean, std):
    options = f"--mean {mean} --std {std}"
    done = run(f"--input {file} {options}")
    assert done.status == 2
    x = BYTES if file == "in.png" else np.load(file)
    assert sorted(re.findall(r"--scale ([\d/]+)", done.stderr)) == ["1", "1/255"]
    for text, scale in (("1", 1.0), ("1/255", 1 / 255)):
        found = fed_by_run(file, f"{options} --scale {text}")
        np.testing.assert_allclose(found, (x * scale - mean) / std, **ROUNDING)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--std 255", "Add --input"),
        ("--input bytes.npy", "--scale 1/255"),
        ("--input in.png --scale 0", "not zero"),
        ("--input in.png --mean nan", "finite"),
        ("--input in.png --scale 1/0", "cannot read --scale"),
        ("--input in.png --mean 0,5", "3 channel"),
        ("--input floats.npy --layout nhwc", "cannot be nhwc"),
        ("--input in.png --background clear", "no colour"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(line, message):
    done = run(line)
    assert done.status == 2 and message in done.stderr


def test_an_option_for_files_alone_says_so():
    assert "not to arrays" in run("--input floats.npy --fit crop").stderr


@pytest.mark.parametrize("file", ["in.png", "bytes.npy", "levels.npy"])
def test_the_other_inputs_of_a_model_are_no_pixels(file):
    graph = "(float[1,3,2,5] x, float[1] gain) => (float[1,3,2,5] y) {y = Mul(x, gain)}"
    Path("model.onnx").write_bytes(onnx_model(graph))
    np.save("gain.npy", np.float32([2]))
    np.save("levels.npy", np.float32(BYTES))
    done = run(f"--input x={file} --input gain=gain.npy --std 255")
    assert "apply to 'x', and not to 'gain'" in done.stderr
    np.testing.assert_allclose(np.load("out.npz")["y"], BYTES / 255 * 2, **ROUNDING)
    assert "given twice" in run("--input x=in.png --input gain=gain.npy --const gain=1").stderr


def test_python_takes_plain_numbers_and_refuses_a_misspelt_choice():
    assert Preprocessing(mean=0.5, std=np.array([1, 2, 4])) == Preprocessing((0.5,), (1, 2, 4))
    with pytest.raises(InputError, match="stretch or crop"):
        Preprocessing(fit="center")


def test_nan_is_not_quantised():
    info = TensorInfo("x", (1,), np.dtype("i1"), Quantization.of(DType.INT8, 0.5))
    with pytest.raises(InputError, match="cannot hold NaN"):
        in_input_type(np.float32([np.nan]), info)


INK = np.eye(2, 5, dtype="u1")


def drawing(mode):
    """Black ink, on a ground that is transparent and hides a nearly black colour."""
    if mode in ("RGBA", "LA"):
        image = Image.new(mode[:-1], (5, 2))
        image.putalpha(Image.fromarray(INK * 255))
        return image, {}
    image = Image.fromarray((1 - INK).astype("u2" if mode == "I;16" else "u1"))
    if mode == "P":
        image.putpalette([0] * 6)
    return image.convert(mode), {"transparency": (1, 1, 1) if mode == "RGB" else 1}


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("mode", "name"),
    [*((x, "in.png") for x in ("RGBA", "LA", "P", "RGB", "L", "I;16")), ("RGBA", "in.tif")],
)
def test_black_ink_on_a_transparent_ground_lies_on_white(mode, name, channels):
    write_model([1, channels, 2, 5])
    image, options = drawing(mode)
    image.save(name, **options)
    assert np.array_equal(fed_by_run(name)[0], [1 - INK] * channels)


def test_white_ink_needs_another_background():
    Image.fromarray(np.dstack([INK * 255] * 4)).save("in.png")
    done = run("--input in.png")
    assert done.status == 2 and "--background black" in done.stderr
    assert np.array_equal(fed_by_run("in.png", "--background black")[0], [INK] * 3)


def test_half_transparent_pixels_are_blended_unless_the_model_takes_alpha():
    Image.new("RGBA", (5, 2), (255, 0, 55, 51)).save("in.png")
    assert fed_by_run("in.png", "--scale 1")[0, :, 0, 0].tolist() == [255, 204, 215]
    write_model([1, 4, 2, 5])
    assert fed_by_run("in.png", "--scale 1")[0, :, 0, 0].tolist() == [255, 0, 55, 51]


@pytest.mark.parametrize("name", ["in.tif", "in.jpg"])
def test_cmyk_is_not_taken_for_rgba(name):
    Image.new("CMYK", (5, 2), (255, 0, 0, 0)).save(name)
    assert fed_by_run(name)[0, :, 0, 0].tolist() == [0, 1, 1]


def test_twelve_bit_samples_span_the_whole_range():
    tags = {256: 2, 257: 1, 258: 12, 259: 1, 262: 1, 273: 8, 277: 1, 278: 1, 279: 3}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    content = b"II*\0\x0c\0\0\0" + b"\xff\xf8\x00\0" + struct.pack("<H", len(tags)) + entries
    image = ImageFile(content + bytes(4), "in.tif").decode(1, "white")
    assert np.asarray(image).tolist() == [[255, 128]]


def test_sixteen_bit_samples_that_would_vanish_are_refused():
    Image.fromarray(INK.astype("u2") * 200).save("in.png")
    assert "would be blank" in run("--input in.png").stderr


def test_postscript_is_not_executed():
    Image.new("L", (5, 2)).save("in.eps")
    assert "PostScript" in run("--input in.eps").stderr
