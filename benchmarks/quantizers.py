"""samebits' quantiser beside ONNX Runtime's: how close each gets to the float model.

Both calibrate on the same real inputs, and are judged on others. Models that the corpus lacks are
taken from the folder SAMEBITS_MODELS.
"""

import argparse
import logging
import os
import tempfile
import wave
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnx
from onnxruntime import quantization
from PIL import Image

from samebits import AccuracyError, evaluate, quantize
from samebits.loader import Source
from tests.support import corpus

PHOTOS = ("astronaut.png", "coffee.png"), ("chelsea.png", "rocket.jpg")
MEAN, STD = np.float32([123.675, 116.28, 103.53]), np.float32([58.395, 57.12, 57.375])


def crops(files, size, normalize, count, part):
    """`part` is 0 for calibration and 1 for the test. Each has its own `files`."""
    width, height = size
    pictures = [Image.open(corpus.shared(f"models/inputs/{x}")).convert("RGB") for x in files[part]]
    generator, rows = np.random.default_rng(part), []
    for number in range(count):
        picture = pictures[number % len(pictures)]
        zoom = min(picture.width / width, picture.height / height) * generator.uniform(0.4, 1)
        room = picture.width - width * zoom, picture.height - height * zoom
        left, top = generator.uniform(0, room)
        box = left, top, left + width * zoom, top + height * zoom
        x = np.float32(picture.resize((width, height), Image.Resampling.BILINEAR, box))
        if generator.random() < 0.5:
            x = x[::-1, ::-1] if width > height else x[:, ::-1]
        rows.append(normalize(x).transpose(2, 0, 1))
    return [np.float32(rows)]


def sentences(count, part, length=64):
    """Paragraphs of Python's language reference, cut or padded to one length."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained("Xenova/all-MiniLM-L6-v2")
    tokenizer.enable_truncation(length)
    tokenizer.enable_padding(length=length)
    paragraphs = {" ".join(x.split()) for text in topics.values() for x in text.split("\n\n")}
    prose = sorted(x for x in paragraphs if len(x) > 80 and x[0].isupper() and x.endswith("."))
    picked = np.random.default_rng(0).permutation(prose)[part::2][:count].tolist()
    encoded = tokenizer.encode_batch(picked)
    return [
        np.int64([getattr(x, k) for x in encoded]) for k in ("ids", "attention_mask", "type_ids")
    ]


def speech(count, part):
    """One recorded word to calibrate on and another to test on, repeated at various speeds."""
    from transformers import WhisperFeatureExtractor

    with wave.open(str(corpus.shared(f"models/inputs/{('yes', 'no')[part]}_1000ms.wav"))) as file:
        word = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768
    generator, times = np.random.default_rng(part), np.arange(len(word))

    def said():
        speed, loudness = generator.uniform([0.8, 0.3], [1.25, 1])
        return np.interp(np.arange(0, len(word), speed), times, word) * loudness

    clips = [
        np.concatenate([said() for _ in range(generator.integers(3, 25))]) for _ in range(count)
    ]
    return [np.float32(WhisperFeatureExtractor()(clips, sampling_rate=16000).input_features)]


imagenet = partial(crops, PHOTOS, (224, 224), lambda x: (x - MEAN) / STD)
INPUTS = {
    "mobilenet_v2_224_float": imagenet,
    "yunet_n_320": partial(crops, [sum(PHOTOS, ())] * 2, (320, 320), lambda x: x[..., ::-1]),
    "ppocr_v2_cls": partial(crops, [["text.png"]] * 2, (192, 48), lambda x: x / 127.5 - 1),
}
EXPORTED = {
    **dict.fromkeys(["resnet18", "dinov2", "vit"], imagenet),
    "minilm": sentences,
    "whisper_enc": speech,
}


def model_and_data(name, count):
    """The model's path, the samples to calibrate on, and those to test on."""
    source = corpus.model(name) if name in INPUTS else corpus.exported(name)
    names, make = Source(source).model.input_names, (INPUTS | EXPORTED)[name]
    return source, *(dict(zip(names, make(count, part))) for part in (0, 1))


def quantize_with_onnxruntime(source, output, data, method="MinMax"):
    """As its documentation advises: preprocessed first, QDQ, int8 and per channel."""
    model = onnx.load(source)
    if model.opset_import[0].version < 13:
        model = onnx.version_converter.convert_version(model, 13)
    onnx.save(model, output)
    quantization.quant_pre_process(output, output, skip_symbolic_shape=True)
    feeds = ({name: x[None] for name, x in zip(data, rows)} for rows in zip(*data.values()))

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    method = quantization.CalibrationMethod[method]
    quantization.quantize_static(
        output, output, Reader(), per_channel=True, calibrate_method=method
    )


# The file, the options that make it, and the runner that judges it.
OURS = {
    "ours.onnx": ({}, "onnxruntime-exact"),
    "ours.tflite": ({}, "litert"),
    "ours-int8.onnx": ({"activations": "int8"}, "onnxruntime-exact"),
}


def compare(name, folder, samples=16, files=("theirs.onnx", *OURS)):
    """For each file: the SQNR of each output on the test inputs, and what the file costs."""
    source, calibration, test = model_and_data(name, samples)
    size, entrants, found = sum(x.stat().st_size for x in Source(source).files), {}, {}
    for file in files:
        path, (options, runner) = folder / file, OURS.get(file, ({}, "onnxruntime-exact"))
        try:
            if file in OURS:
                share = quantize(source, path, calibration, **options).integer_share
            else:
                quantize_with_onnxruntime(source, path, calibration)
                share = 1
        except AccuracyError as error:
            found[file] = [x.sqnr for x in error.report.errors], "refused, on its own samples"
        else:
            cost = f"{path.stat().st_size / size:.0%} of the size, {share:.0%} in integers"
            entrants[file] = f"{path}@{runner}", cost
    results = evaluate([source, *(x for x, _ in entrants.values())], test).results[1:]
    for (file, (_, cost)), result in zip(entrants.items(), results):
        found[file] = list(result.agreement.sqnr.values()), cost
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(INPUTS | EXPORTED)}")
    parser.add_argument("--samples", type=int, default=16, help="to calibrate on, and to judge on")
    parser.add_argument("--files", nargs="+", default=["theirs.onnx", *OURS], help="to make")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    for name in arguments.models or INPUTS | (EXPORTED if "SAMEBITS_MODELS" in os.environ else {}):
        with tempfile.TemporaryDirectory() as folder:
            print(f"{name}: the outputs' mean SQNR in dB, and the least")
            found = compare(name, Path(folder), arguments.samples, arguments.files)
            for file, (ratios, cost) in found.items():
                print(f"  {file:15} {np.mean(ratios):5.1f} {min(ratios):5.1f}  {cost}", flush=True)


if __name__ == "__main__":
    main()
