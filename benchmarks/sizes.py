"""Models whose sizes vary, on one thread, against fixed shapes and ONNX Runtime."""

from __future__ import annotations

import argparse
import json
import logging
import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.tables import Table
from samebits import Session
from samebits.tools.bench.timing import interleaved_medians
from samebits.tools.reports import duration
from tests.support.corpus import SHARED

RANDOM = np.random.default_rng(0)

# In a new process: import a runtime, open MiniLM, and run 40 sentences of 26 lengths.
SENTENCES = """
import json, logging.handlers, re, sys, time
import numpy as np
lengths = np.random.default_rng(0).permutation([*range(6, 32), *range(8, 22)])
ones = [np.ones((1, n), np.int64) for n in lengths]
feeds = [{"input_ids": x * 2000, "attention_mask": x, "token_type_ids": x * 0} for x in ones]
logging.getLogger("samebits").addHandler(records := logging.handlers.BufferingHandler(1000))
logging.getLogger("samebits").setLevel(logging.INFO)
start = time.perf_counter()
if sys.argv[1] == "samebits":
    import samebits
    run = samebits.Session(sys.argv[2], threads=1).run
else:
    import onnxruntime
    (options := onnxruntime.SessionOptions()).intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(sys.argv[2], options)
    run = lambda feed: session.run(None, feed)
for feed in feeds:
    run(feed)
seconds = time.perf_counter() - start
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
print(json.dumps([seconds, peak, sum(x.msg.startswith("compiling") for x in records.buffer)]))
"""


def floats(*shape: int) -> np.ndarray:
    return RANDOM.standard_normal(shape, np.float32)


def tokens(*shape: int) -> np.ndarray:
    return RANDOM.integers(1000, 20000, shape)


def text(batch: int, length: int) -> dict:
    mask = np.ones((batch, length), np.int64)
    return {"input_ids": tokens(batch, length), "attention_mask": mask, "token_type_ids": mask * 0}


def decoder(length: int, past: int) -> dict:
    names = (f"past_key_values.{layer}.{kind}" for layer in (0, 1) for kind in ("key", "value"))
    return {
        "input_ids": tokens(1, length),
        "attention_mask": np.ones((1, past + length), np.int64),
        "position_ids": np.arange(past, past + length)[None],
        **{name: floats(1, 3, past, 64) for name in names},
    }


def images(name: str, batch: int, height: int, width: int) -> dict:
    return {name: floats(batch, 3, height, width)}


def speech(batch: int, samples: int) -> dict:
    return {"input": floats(batch, samples), "state": floats(2, batch, 128), "sr": np.array(16000)}


def phonemes(length: int) -> dict:
    """Without noise, so that every run speaks for as long."""
    lengths, scales = np.array([length]), np.float32([0, 1, 0])
    return {"input": tokens(1, length) % 130, "input_lengths": lengths, "scales": scales}


def scene(height: int, width: int) -> dict:
    """Each has another number of boxes."""
    return {"x": RANDOM.random((1, 3, height, width), np.float32)}


# How to make each model's inputs, and its sizes. The first two are small, and are not measured.
TEXT = text, [(1, 1), (1, 12), (1, 17), (3, 100)]
IMAGE_SIZES = [(1, 64, 64), (1, 128, 160), (1, 320, 256), (4, 96, 192)]
MODELS = {
    "minilm": TEXT,
    "minilm_q": TEXT,
    "whisper_dec": (
        lambda length: {"ids": tokens(1, length), "hidden": floats(1, 1500, 384)},
        [(1,), (2,), (11,), (60,)],
    ),
    "smol_dynamo": (decoder, [(9, 0), (1, 9), (1, 500), (37, 20)]),
    "resnet18": (partial(images, "x"), IMAGE_SIZES),
    "ppocr_v4_det": (partial(images, "x"), IMAGE_SIZES),
    "yunet_n_dynamic": (partial(images, "input"), IMAGE_SIZES),
    "silero_vad": (speech, [(1, 576), (1, 576), (1, 512), (7, 576)]),
    "piper": (phonemes, [(12,), (31,), (64,)]),
    "ssdlite": (scene, [(320, 320)] * 4),
}


def sentences(model: Path, rounds: int) -> None:
    table = Table("40 sentences", ">Time", ">Peak memory", ">Compilations")
    with tempfile.TemporaryDirectory() as cache:

        def run(runtime: str) -> list[float]:
            command = [sys.executable, "-c", SENTENCES, runtime, model]
            environment = os.environ | {"SAMEBITS_CACHE": cache}
            return json.loads(subprocess.check_output(command, env=environment))

        cold = [run("samebits")]
        warm, peer = zip(*[(run("samebits"), run("onnxruntime")) for _ in range(rounds)])
        rows = {"From an empty cache": cold, "From the cache": warm, "ONNX Runtime": peer}
        for title, runs in rows.items():
            seconds, peak, compilations = map(statistics.median, zip(*runs))
            table.row(title, duration(seconds), f"{peak / 1e6:.0f} MB", f"{compilations:.0f}")
        stored = sum(x.stat().st_size for x in Path(cache).rglob("*") if x.is_file())
    print(f"\nThe cache is {stored / model.stat().st_size:.2f}× the file.\n", flush=True)


def unseen_sizes(
    table: Table, name: str, model: Path, seconds: float, records: BufferingHandler
) -> None:
    (options := onnxruntime.SessionOptions()).intra_op_num_threads = 1
    options.log_severity_level = 3
    peer, session = onnxruntime.InferenceSession(model, options), Session(model, threads=1)
    inputs_for, all_sizes = MODELS[name]
    for sizes in all_sizes[:2]:
        session.run(inputs_for(*sizes))
    for sizes in all_sizes[2:]:
        records.flush()
        found = session.run(feed := inputs_for(*sizes))
        compilations = sum(x.msg.startswith("specialising") for x in records.buffer)
        constants = {key: x for key, x in feed.items() if not x.ndim}
        tensors = {key: x for key, x in feed.items() if x.ndim}
        shapes = {key: x.shape for key, x in tensors.items()}
        fixed = Session(model, threads=1, shapes=shapes, constants=constants)
        same = all(y.tobytes() == found[key].tobytes() for key, y in fixed.run(tensors).items())
        calls = (
            partial(session.run, feed),
            partial(fixed.run, tensors),
            partial(peer.run, None, feed),
        )
        ours, *others = interleaved_medians(calls, seconds)
        cells = "×".join(map(str, sizes)), compilations, "yes" if same else "NO", duration(ours)
        table.row(f"`{name}`", *cells, *(f"{ours / other:.2f}×" for other in others))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of the exported models, each as NAME.onnx")
    parser.add_argument("names", nargs="*", help=f"of sentences, {', '.join(MODELS)}")
    parser.add_argument("--seconds", type=float, default=1, help="for each size")
    parser.add_argument("--rounds", type=int, default=5, help="of the sentences")
    arguments = parser.parse_args()
    names = arguments.names or ["sentences", *MODELS]
    if "sentences" in names:
        sentences(arguments.folder / "minilm.onnx", arguments.rounds)
    if names == ["sentences"]:
        return
    logging.getLogger("samebits").addHandler(records := BufferingHandler(1000))
    logging.getLogger("samebits").setLevel(logging.INFO)
    times = ">Time", ">Of fixed", ">Of ONNX Runtime"
    table = Table("Model", "New size", ">Compilations", "Same bytes", *times)
    for name in (name for name in MODELS if name in names):
        paths = [folder / f"{name}.onnx" for folder in (arguments.folder, SHARED / "models/onnx")]
        if model := next(filter(Path.exists, paths), None):
            unseen_sizes(table, name, model, arguments.seconds, records)
        else:
            table.row(f"`{name}`", "not found")


if __name__ == "__main__":
    main()
