"""How long MobileNetV2 takes to convert, and how fast the result is beside Google's own file."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from samebits.inputs.files import random_inputs
from samebits.loader import Source
from samebits.runners.litert import LiteRt
from tests.support.corpus import SHARED

ROUNDS = 200


def main() -> None:
    source = SHARED / "models/onnx/mobilenet_v2_224_qdq_int8.onnx"
    files = {
        "mobilenet_v2_224_int8": (
            SHARED / "models/tflite/mobilenet_v2_224_int8.tflite"
        ).read_bytes()
    }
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

    runtimes = {name: LiteRt(content) for name, content in files.items()}
    inputs = {name: random_inputs(Source(content).model.inputs) for name, content in files.items()}
    best = dict.fromkeys(files, float("inf"))
    for _ in range(ROUNDS):  # interleaved, so that the machine's moods affect all alike
        for name, runtime in runtimes.items():
            start = time.thread_time()
            runtime.run(inputs[name])
            best[name] = min(best[name], time.thread_time() - start)
    for name, seconds in best.items():
        ratio = seconds / best["mobilenet_v2_224_int8"]
        print(f"XNNPACK, one thread, {name}: {seconds * 1e3:.2f} ms ({ratio:.2f}×)")


if __name__ == "__main__":
    main()
