"""How fast our TFLite files run in XNNPACK.

Without arguments: MobileNetV2 beside Google's own file. With a folder: each ONNX model in it beside
the file that onnx2tf writes. A model's inputs are those in the `.npz` of its name, or else random.
"""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

import samebits
from benchmarks.models import model_path
from benchmarks.tables import Table
from samebits.inputs.files import random_inputs
from samebits.ir import Array
from samebits.loader import Source
from samebits.runners import RUNNERS, Job, RunFailure, execute
from samebits.runners.litert import LiteRt
from samebits.tools.convert.report import TensorDifference

GOOGLES = "mobilenet_v2_224_int8"
ROUNDS = 200
SECONDS = 0.4  # for each file, after which a slow one gets no more than LEAST_ROUNDS
LEAST_ROUNDS = 5
ONNX2TF_FACTOR = 1e-2  # of an output's range. Generous, so that no file is left out unfairly
ONNX2TF_SECONDS = 600

Inputs = dict[str, Array]


def best_times(files: dict[str, bytes], inputs: dict[str, Inputs]) -> dict[str, float]:
    """CPU seconds on one thread. The runs are interleaved, so that noise affects all alike."""
    runtimes = {name: LiteRt(content) for name, content in files.items()}
    for name, runtime in runtimes.items():
        runtime.run(inputs[name])
    best, end = dict.fromkeys(files, math.inf), time.thread_time() + SECONDS * len(files)
    for rounds in range(ROUNDS):
        if rounds >= LEAST_ROUNDS and time.thread_time() > end:
            break
        for name, runtime in runtimes.items():
            start = time.thread_time()
            runtime.run(inputs[name])
            best[name] = min(best[name], time.thread_time() - start)
    return best


def beside_google() -> None:
    source = model_path("mobilenet_v2_224_qdq_int8")
    files = {GOOGLES: model_path(GOOGLES).read_bytes()}
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "converted.tflite")
        for options in ([], ["--io-layout", "nhwc", "--io-type", "int8"]):
            command = [sys.executable, "-m", "samebits", "convert", source, "-o", output, *options]
            start, name = time.perf_counter(), " ".join(["convert", *options])
            before = sum(os.times()[2:4])
            subprocess.run(command, check=True, capture_output=True)
            busy = sum(os.times()[2:4]) - before
            print(f"{name}: {time.perf_counter() - start:.1f} s, and {busy:.1f} s of CPU time")
            files[name] = output.read_bytes()

    inputs = {name: random_inputs(Source(content).model.inputs) for name, content in files.items()}
    best = best_times(files, inputs)
    for name, seconds in best.items():
        ratio = seconds / best[GOOGLES]
        print(f"XNNPACK, one thread, {name}: {seconds * 1e3:.2f} ms ({ratio:.2f}×)")


def write_with_onnx2tf(source: Source, inputs: Inputs, target: Path) -> None:
    """`target` is left empty if onnx2tf fails. Its environment is the Makefile's."""
    programs = Path(os.environ["ONNX2TF_VENV"], "bin")
    command = [programs / "python", "-m", "onnx2tf", "-i", "model.onnx", "-o", "out", "-n"]
    # Without this, onnx2tf takes every input of three dimensions for channels first.
    if sequences := [name for name, x in inputs.items() if x.ndim == 3]:
        command += ["-kat", *sequences]
    if any(info.static_shape is None for info in source.model.inputs):
        command += ["-ois", *(f"{n}:{','.join(map(str, x.shape))}" for n, x in inputs.items())]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        shutil.copyfile(source.files[0], folder / "model.onnx")  # it overwrites its input
        for weights in source.files[1:]:
            shutil.copyfile(weights, folder / weights.name)
        # It downloads images for its own checks unless it finds this file.
        images = np.zeros((20, 128, 128, 3), np.float32)
        np.save(folder / "calibration_image_sample_data_20x128x128x3_float32.npy", images)
        environment = os.environ | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
        environment.pop("PYTHONPATH", None)
        with contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run(
                command, cwd=folder, env=environment, capture_output=True, timeout=ONNX2TF_SECONDS
            )
        written = folder / "out/model_float32.tflite"
        target.write_bytes(written.read_bytes() if written.exists() else b"")


def layouts(x: Array) -> list[Array]:
    """`x` with channels last, and as it is."""
    return [np.ascontiguousarray(np.moveaxis(x, 1, -1)), x] if x.ndim > 2 else [x]


def inputs_for(content: bytes, inputs: Inputs) -> Inputs:
    """In the file's order and layout. onnx2tf changes the characters that TensorFlow refuses."""
    by_letters = {re.sub(r"\W|_", "", name): x for name, x in inputs.items()}
    found = {}
    for entry in Interpreter(model_content=content).get_input_details():
        x = by_letters[re.sub(r"\W|_", "", entry["name"])]
        fitting = [y for y in layouts(x)[x.ndim == 3 :] if y.shape == tuple(entry["shape"])]
        found[entry["name"]] = [*fitting, x][0].astype(entry["dtype"])
    return found


def is_right(content: bytes, source: Source, inputs: Inputs) -> bool:
    """Whether the file has each of the source's outputs, in any order and either layout.

    It runs twice, since a fused LSTM may keep a state that the source does not have.
    """
    try:
        found = execute(RUNNERS["litert"], Job(content), [inputs_for(content, inputs)] * 2)
    except (KeyError, ValueError, RuntimeError):
        return False
    expected = execute(RUNNERS["onnxruntime"], Job.of(source), [inputs])
    if isinstance(found, RunFailure) or isinstance(expected, RunFailure):
        return False
    return all(
        any(
            TensorDifference.of("", "", y.ravel(), x.ravel(), factor=ONNX2TF_FACTOR).agrees
            for y in found[-1].outputs
            for x in layouts(wanted.astype(y.dtype))
        )
        for wanted in expected[0].outputs
    )


def beside_onnx2tf(models: list[Path], kept: Path) -> None:
    table = Table("Model", ">Ours", ">onnx2tf's", ">Ours / theirs")
    kept.mkdir(parents=True, exist_ok=True)
    verified, ratios = 0, []
    for path in models:
        source, given = Source(path), path.with_suffix(".npz")
        arrays = np.load(given) if given.exists() else random_inputs(source.model.inputs)
        inputs = {info.name: arrays[info.name] for info in source.model.inputs}
        ours, theirs = (kept / f"{path.stem}.{by}.tflite" for by in ("samebits", "onnx2tf"))
        shapes = {name: x.shape for name, x in inputs.items()}
        try:
            samebits.convert(source, ours, inputs=inputs, shapes=shapes, io_layout="nhwc")
        except samebits.SamebitsError as error:
            table.row(f"`{path.stem}`", " ".join(str(error).split()))
            continue
        verified += 1
        if not theirs.exists():
            write_with_onnx2tf(source, inputs, theirs)
        files = {"ours": ours.read_bytes()}
        if (content := theirs.read_bytes()) and is_right(content, source, inputs):
            files["theirs"] = content
        best = best_times(files, {by: inputs_for(file, inputs) for by, file in files.items()})
        cells = [f"{seconds * 1e3:.3g} ms" for seconds in best.values()]
        if "theirs" in best:
            ratios.append(best["ours"] / best["theirs"])
            cells.append(f"{ratios[-1]:.2f}")
        else:
            cells.append("wrong" if content else "fails")
        table.row(f"`{path.stem}`", *cells)
    print(f"\n{verified} of {len(models)} are verified. onnx2tf gets {len(ratios)} of those right.")
    if ratios:
        mean, slower = statistics.geometric_mean(ratios), sum(ratio > 1.05 for ratio in ratios)
        print(
            f"Ours take {mean:.2f} of the time, at worst {max(ratios):.2f}. {slower} exceed 1.05."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, help="ONNX files, or folders of them")
    parser.add_argument(
        "--keep",
        type=Path,
        default=Path("build/conversion"),
        help="a folder for the converted files. Those of onnx2tf are used again",
    )
    arguments = parser.parse_args()
    if not arguments.models:
        return beside_google()
    found = (sorted(path.glob("*.onnx")) if path.is_dir() else [path] for path in arguments.models)
    return beside_onnx2tf([path for paths in found for path in paths], arguments.keep)


if __name__ == "__main__":
    main()
