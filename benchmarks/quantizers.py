"""samebits' quantiser beside ONNX Runtime's: how close each gets to the float model.

Both calibrate on the same random crops of the corpus's pictures, and are judged on other crops.
"""

import argparse
import logging
import os
import tempfile
from pathlib import Path

import numpy as np
import onnx
from PIL import Image

from samebits.tools.evaluate import evaluate
from samebits.tools.quantize import quantize
from tests.support import corpus

PHOTOS = ("astronaut.png", "coffee.png", "chelsea.png", "rocket.jpg")
IMAGENET = np.float32([123.675, 116.28, 103.53]), np.float32([58.395, 57.12, 57.375])
# The pictures, the width and the height, and what becomes of an RGB pixel.
MODELS = {
    "mobilenet_v2_224_float": (PHOTOS, (224, 224), lambda x: (x - IMAGENET[0]) / IMAGENET[1]),
    "yunet_n_320": (PHOTOS, (320, 320), lambda x: x[..., ::-1]),
    "ppocr_v2_cls": (("text.png",), (192, 48), lambda x: x / 127.5 - 1),
}


def crops(name, count, seed):
    files, (width, height), normalize = MODELS[name]
    pictures = [Image.open(corpus.shared(f"models/inputs/{x}")).convert("RGB") for x in files]
    generator, rows = np.random.default_rng(seed), []
    for number in range(count):
        picture = pictures[number % len(pictures)]
        zoom = min(picture.width / width, picture.height / height) * generator.uniform(0.4, 1)
        room = picture.width - width * zoom, picture.height - height * zoom
        left, top = generator.uniform(0, room)
        box = left, top, left + width * zoom, top + height * zoom
        x = np.float32(picture.resize((width, height), Image.Resampling.BILINEAR, box))
        if generator.random() < 0.5:
            x = x[::-1, ::-1] if name == "ppocr_v2_cls" else x[:, ::-1]
        rows.append(normalize(x).transpose(2, 0, 1))
    return np.float32(rows)


def quantize_with_onnxruntime(source, output, rows, method="MinMax"):
    """As its documentation advises: preprocessed first, QDQ, int8 and per channel."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from onnxruntime import quantization

    model = onnx.load(source)
    if model.opset_import[0].version < 13:
        model = onnx.version_converter.convert_version(model, 13)
    onnx.save(model, output)
    quantization.quant_pre_process(output, output, skip_symbolic_shape=True)
    feeds = ({model.graph.input[0].name: x[None]} for x in rows)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    method = quantization.CalibrationMethod[method]
    quantization.quantize_static(
        output, output, Reader(), per_channel=True, calibrate_method=method
    )


def compare(name, folder, samples=16):
    """For each quantised file and runner: the SQNR of each output, on the held-out crops."""
    source, rows = corpus.model(name), crops(name, samples, 0)
    quantize_with_onnxruntime(source, folder / "theirs.onnx", rows)
    for file in ("ours.onnx", "ours.tflite"):
        quantize(source, folder / file, {"x": rows})
    entrants = [
        *(f"{x}.onnx@onnxruntime{y}" for y in ("-plain", "") for x in ("theirs", "ours")),
        "ours.tflite@litert",
    ]
    held_out = {"x": crops(name, samples, 1)}
    report = evaluate([source, *(f"{folder}/{x}" for x in entrants)], held_out)
    return {x: result.agreement.sqnr for x, result in zip(entrants, report.results[1:])}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--samples", type=int, default=16, help="to calibrate on, and to judge on")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            print(f"{name}: mean SQNR in dB, and that of each output")
            for entrant, ratios in compare(name, Path(folder), arguments.samples).items():
                each = " ".join(f"{x:5.1f}" for x in ratios.values())
                print(f"  {entrant:30} {np.mean(list(ratios.values())):5.1f}  {each}", flush=True)


if __name__ == "__main__":
    main()
