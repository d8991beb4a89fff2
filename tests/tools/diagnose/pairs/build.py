"""Builds the healthy pairs. A pair that is already in the folder is not built again.

A pair is healthy if, in their own runtimes and on samples that calibration did not see, its files
agree on every output by at least LEAST_DECIBELS (the output's variance over the mean squared
error, leaving out padded tokens), and a classifier's files choose the same class on LEAST_TOP_1 of
the samples. The others go to `excluded`, each with its reason; delete that file to try one again.
"""

import argparse
import json
import multiprocessing
import shutil
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from fnmatch import fnmatch
from pathlib import Path

import numpy as np

from tests.support.corpus import SHARED

from . import runtimes
from .sources import SOURCES, with_states
from .tools import TOOLS, Job

LEAST_DECIBELS = {"float32": 70, "float16": 35, "quantised": 15}
LEAST_TOP_1 = 0.8
ONLY_FLOAT32_DECIBELS = 110
CALIBRATION, CHECK = slice(0, 32), slice(32, None)

# For each source, the tools that make the other file of a pair. "a.b" is b run on a's result.
PLAN = {
    "mnist": """onnxsim qdq qoperator dynamic-uint8 float16 onnx2tf onnx2tf-int8 onnx2tf-dynamic
        onnx2tf.edge-int8 onnx2tf.edge-int16 mnist_dynamic_uint8""",
    "micro_kws": """extended qdq-percentile onnx2tf-dynamic micro_kws_qdq_int8
        micro_kws_qop_int8""",
    "text_direction": "onnxsim basic ort-float16 qdq-int16 onnx2tf onnx2tf-tf-float16",
    "ultraface": """onnxsim extended qdq-channels qoperator-channels onnx2tf onnx2tf-tf-int8
        onnx2tf-float16 onnx2tf-int8 onnx2tf.edge-weights onnx2tf.edge-int8""",
    "yunet": "qdq-int16 qdq-uint8 float16 onnx2tf onnx2tf-float16 onnx2tf-tf",
    "text_detector": "onnxsim onnx2tf",
    "super_resolution": "qdq onnx2tf",
    "silero": "onnxsim basic dynamic-channels",
    "resnet8": "edge-dynamic resnet8_int8",
    "wake_words": "edge-weights vww_int8",
    "keywords": "kws_int8",
    "anomaly": "edge-dynamic ad_int8",
    "fused_lstm": "mnist_lstm_int8",
    "mobilenet": """extended qdq-channels onnx2tf-float16 onnx2tf.edge-dynamic
        onnx2tf.edge-int8 mobilenet_v2_224_torch_int8""",
    "minilm2": """onnxsim fused extended dynamic dynamic-channels fused.dynamic ort-float16
        onnx2tf""",
    "minilm": "published-minilm",
    "twins": """onnxsim basic qdq-uint8 qoperator float16 onnx2tf onnx2tf-int8 onnx2tf-tf-int8
        onnx2tf.edge-int8""",
    "denoiser": """onnxsim qdq-channels ort-float16 onnx2tf onnx2tf-tf onnx2tf-tf-float16
        onnx2tf-tf-dynamic onnx2tf.edge-dynamic""",
    "lstm": "lstm-cells dynamic onnx2tf tf-unrolled tf-while mnist_lstm_float",
    "gru": "gru-cells onnxsim float16 onnx2tf onnx2tf-dynamic",
    "bilstm": "extended dynamic-channels onnx2tf",
    "stream_lstm": "onnxsim dynamic onnx2tf",
    "stream_gru": "basic ort-float16 onnx2tf-unrolled",
    "variables": "tf-variables-float16 tf-variables-dynamic",
    "signatures": "edge-weights",
    "dinov2": "extended dynamic-channels onnx2tf onnx2tf.edge-dynamic",
    "whisper": "onnxsim qdq-matmuls float16 onnx2tf-float16",
    "smollm": "basic four-bit dynamic-channels ort-float16",
    "resnet18": "qdq-uint8",
}
PAIRS = [f"{source}.{chain}" for source, chains in PLAN.items() for chain in chains.split()]
# Other tools on the same sources, which were not used to set any threshold.
HELD_OUT = """
    bilstm.onnx2tf.edge-weights bilstm.ort-float16 denoiser.dynamic-uint8
    denoiser.onnx2tf.edge-int16 denoiser.onnx2tf.edge-int8 denoiser.qdq-percentile
    denoiser.qoperator dinov2.qdq-int16 gru.gru-cells.dynamic gru.onnx2tf.edge-dynamic gru.qdq
    lstm.lstm-cells.qdq lstm.onnx2tf.edge-dynamic lstm.onnx2tf.edge-int8
    lstm.onnx2tf.edge-weights lstm.qdq-channels micro_kws.dynamic-uint8
    micro_kws.qoperator-channels minilm2.four-bit minilm2.onnx2tf.edge-dynamic
    silero.ort-float16 stream_gru.onnx2tf-unrolled.edge-dynamic stream_gru.qdq
    stream_lstm.float16 stream_lstm.qoperator text_direction.onnx2tf.edge-weights
    twins.dynamic-uint8 twins.qdq-int16 twins.qdq-percentile whisper.dynamic-channels
    whisper.fused whisper.qdq-int16 whisper.qoperator
"""
PAIRS += HELD_OUT.split()


def source_of(name):
    return SOURCES[name.split(".")[0]]


def tools_of(name):
    return [TOOLS[tool] for tool in name.split(".")[1:]]


def model_file(name, folder):
    """The source or a tool's result, which is made if it is not there yet."""
    source, tools = source_of(name), tools_of(name)
    path = folder / "models" / (name + [source, *tools][-1].suffix)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        # Some tools leave files in the working folder, and any may be interrupted.
        with tempfile.TemporaryDirectory(dir=folder) as temporary, chdir(temporary):
            target = Path(temporary, "model" + path.suffix)
            if tools:
                model = model_file(name.rpartition(".")[0], folder)
                calibration = samples_of(name, folder, CALIBRATION)
                tools[-1].write(Job(model, target, calibration, source.free_shapes))
            else:
                source.write(target)
            target.rename(path)
    return path


def samples_of(name, folder, part):
    source, source_name = source_of(name), name.split(".")[0]
    model = model_file(source_name, folder)
    path = model.with_suffix(".npz")
    if not path.exists():
        inputs = source.inputs()
        np.savez(path, **(with_states(model, source, inputs) if source.feedback else inputs))
    with np.load(path) as samples:
        return {key: values[part] for key, values in samples.items()}


def agreement(name, a, b, samples):
    source = source_of(name)
    expected, actual = (runtimes.run(path, samples, source.streaming) for path in (a, b))
    if "attention_mask" in samples:  # what a model gives for padding is thrown away
        tokens = samples["attention_mask"] == 1
        expected, actual = ({k: v[tokens] for k, v in side.items()} for side in (expected, actual))
    figures = {"decibels": runtimes.decibels(expected, actual)}
    if source.classifier:
        figures["top_1"] = runtimes.top_1_agreement(expected, actual)
    return figures


def diff_arguments(source, sample):
    arguments = []
    for name, value in sample.items():
        if name in source.constants:
            arguments += ["--const", f"{name}={value}"]
        elif source.free_shapes:
            arguments += ["--shape", f"{name}={'x'.join(map(str, value.shape))}"]
    return arguments


def build(name, folder):
    source, tool = source_of(name), tools_of(name)[-1]
    a, b = model_file(name.split(".")[0], folder), model_file(name, folder)
    samples = samples_of(name, folder, CHECK)
    figures = agreement(name, a, b, samples)
    if (
        figures["decibels"] < LEAST_DECIBELS[tool.precision]
        or figures.get("top_1", 1) < LEAST_TOP_1
    ):
        raise ValueError(f"the files disagree: {figures}")
    if tool.precision != "float32" and figures["decibels"] > ONLY_FLOAT32_DECIBELS:
        raise ValueError("the tool left the arithmetic as it was")
    sample = runtimes.each(samples)[0]
    record = {
        "tool": tool.maker,
        "precision": tool.precision,
        "kind": source.kind,
        "arguments": diff_arguments(source, sample),
        "agreement": figures,
    }
    inputs = {key: value for key, value in sample.items() if key not in source.constants}
    write_pair(folder / "healthy" / name, a, b, inputs, record)


def write_pair(place, a, b, inputs, record):
    shutil.rmtree(place, ignore_errors=True)
    place.mkdir(parents=True)
    files = {"a": "a" + a.suffix, "b": "b" + b.suffix}
    (place / files["a"]).hardlink_to(a)
    (place / files["b"]).hardlink_to(b)
    np.savez(place / "input.npz", **inputs)
    (place / "pair.json").write_text(json.dumps(files | record, indent=2) + "\n")


def in_own_process(function, *arguments):
    """A runtime may crash on a file that a tool got wrong."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def options(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'mnist.*' or '*.qdq*'")
    parser.add_argument("--folder", type=lambda text: Path(text).absolute(), default="build/pairs")
    if not SHARED.is_dir():
        parser.error(f"the model corpus is not in {SHARED}; set SAMEBITS_CORPUS")
    return parser.parse_args()


def main():
    arguments = options(__doc__)
    folder = arguments.folder
    (folder / "excluded").mkdir(parents=True, exist_ok=True)
    for name in PAIRS:
        record, reason = folder / f"healthy/{name}/pair.json", folder / f"excluded/{name}.txt"
        wanted = any(fnmatch(name, pattern) for pattern in arguments.patterns)
        if wanted and not record.exists() and not reason.exists():
            samples_of(name, folder, CHECK)  # a source that cannot be had stops the build
            try:
                in_own_process(build, name, folder)
                print(name, json.loads(record.read_text())["agreement"], flush=True)
            except Exception as error:
                reason.write_text(f"{type(error).__name__}: {' '.join(str(error).split())}\n")
                print(name, "is excluded", flush=True)

    records = [json.loads(path.read_text()) for path in folder.glob("healthy/*/pair.json")]
    print(f"\n{len(records)} healthy pairs in {folder / 'healthy'}")
    for key in ("tool", "kind"):
        counts = Counter(record[key] for record in records).most_common()
        print(f"By {key}:", "; ".join(f"{value} {count}" for value, count in counts))
    for reason in sorted(folder.glob("excluded/*.txt")):
        print(f"Excluded {reason.stem}: {reason.read_text()[:200].strip()}")


if __name__ == "__main__":
    main()
