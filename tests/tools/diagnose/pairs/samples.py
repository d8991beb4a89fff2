"""Realistic inputs, made from the corpus's photographs, digits and recordings.

Each function returns COUNT samples, stacked on a new first axis.
"""

import wave

import numpy as np
from PIL import Image, ImageDraw

from tests.support.corpus import SHARED

COUNT = 48
INPUTS = SHARED / "models/inputs"
PHOTOGRAPHS = ("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg")


def photographs(height, width, files=PHOTOGRAPHS):
    """Crops of at least 60% of each side, as RGB in 0..255 with the channels last."""
    rng = np.random.default_rng(0)
    images = [Image.open(INPUTS / file).convert("RGB") for file in files]
    crops = []
    for index in range(COUNT):
        image = images[index % len(images)]
        size = np.array(image.size) * rng.uniform(0.6, 1)
        corner = (image.size - size) * rng.random(2)
        crops.append(image.resize((width, height), box=(*corner, *(corner + size))))
    return np.stack(crops).astype(np.float32)[:, None]


def channels_first(images):
    return np.ascontiguousarray(np.moveaxis(images, -1, 2), np.float32)


def imagenet(size):
    scaled = photographs(size, size) / 255
    return channels_first((scaled - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225))


def handwriting(height, width):
    """In -1..1. Every other one is upside down."""
    images = channels_first(photographs(height, width, ["text.png"]) / 127.5 - 1)
    images[1::2] = images[1::2, ..., ::-1, ::-1]
    return images


def captions(height, width):
    """Photographs with printed words on them, in -1..1."""
    words = (INPUTS / "imagenet_labels.txt").read_text().split()
    images = []
    for index, pixels in enumerate(photographs(height, width)):
        image = Image.fromarray(pixels[0].astype(np.uint8))
        caption = " ".join(words[2 * index : 2 * index + 2])
        ImageDraw.Draw(image).text((8, index), caption, font_size=24, stroke_width=1)
        images.append(image)
    return channels_first(np.stack(images)[:, None] / 127.5 - 1)


def labelled_digits():
    with np.load(INPUTS / "mnist_test_500.npz") as data:
        return data["x"].astype(np.float32) / 255, data["y"].astype(np.int64)


def digits(*shape, first=0):
    return labelled_digits()[0][first : first + COUNT].reshape(COUNT, *shape)


def digit_rows():
    """One row for each call of a streaming model."""
    return labelled_digits()[0].reshape(-1, 1, 28)[:COUNT]


def keywords():
    with np.load(INPUTS / "kws_mlperf_1000.npz") as data:
        return (data["x"][:COUNT, None].astype(np.float32) - 83) * np.float32(0.584703)


def recording(word):
    with wave.open(str(INPUTS / f"{word}_1000ms.wav")) as file:
        return np.frombuffer(file.readframes(16000), "<i2").astype(np.float32) / 32768


def utterances():
    """A second of "yes" or "no" at 16 kHz, shifted, at another volume and with some noise."""
    rng = np.random.default_rng(0)
    words = np.stack([recording("yes"), recording("no")] * (COUNT // 2))
    shifted = np.stack([np.roll(word, rng.integers(-2000, 2000)) for word in words])
    noise = rng.normal(0, 0.002, words.shape)
    return (shifted * rng.uniform(0.4, 1.2, (COUNT, 1)) + noise).astype(np.float32)


def speech_frames():
    """Consecutive frames of 512 samples, each after 64 of context."""
    sound = np.concatenate([recording("no"), recording("yes")])
    return np.stack([sound[None, start : start + 576] for start in range(0, 512 * COUNT, 512)])


def log_mel(frames, bands):
    """The utterances' power in decibels, as [sample, frame, band]."""
    starts = np.linspace(0, 16000 - 512, frames).astype(int)
    windows = utterances()[:, starts[:, None] + np.arange(512)] * np.hanning(512)
    power = np.abs(np.fft.rfft(windows, 1024)) ** 2
    mel = np.log1p(np.fft.rfftfreq(1024, 1 / 16000) / 700)
    position = mel / mel[-1] * (bands + 1)
    triangles = np.maximum(0, 1 - np.abs(position[:, None] - np.arange(1, bands + 1)))
    return (10 * np.log10(power @ triangles + 1e-10)).astype(np.float32)


def tokens(repository, length, vocabulary=None):
    """Passages of Python's manual, padded on the right. Rarer tokens than `vocabulary` go."""
    from pydoc_data.topics import topics

    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(repository)
    rng = np.random.default_rng(0)
    ids, mask = np.zeros((2, COUNT, 1, length), np.int64)
    for index, topic in enumerate(sorted(topics)[:COUNT]):
        passage = tokenizer(" ".join(topics[topic].replace("*", "").split()[:150]))["input_ids"]
        kept = [token for token in passage if vocabulary is None or token < vocabulary]
        kept = kept[: rng.integers(length // 2, length + 1)]
        ids[index, 0, : len(kept)], mask[index, 0, : len(kept)] = kept, 1
    return {"input_ids": ids, "attention_mask": mask}
