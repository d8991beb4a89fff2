"""The time and the memory that `quantize` and `evaluate` take for ten times the samples."""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.models import model_path
from samebits import evaluate, quantize
from samebits.inputs.images import Preprocessing
from tests.support import corpus


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", nargs="?", type=int, default=300, help="the smaller number")
    count = parser.parse_args().samples
    source, pixels = model_path("mnist_opset8"), Preprocessing(std=(255,))
    digits = np.load(corpus.shared("models/inputs/mnist_test_500.npz"))["x"][:count]
    with tempfile.TemporaryDirectory() as folder:
        data, output = Path(folder, "data"), Path(folder, "model.tflite")
        data.mkdir()
        for samples in (count, count, 10 * count):  # the first round compiles
            for number in range(samples):
                np.save(data / f"{number}.npy", digits[number % len(digits)])
            start = time.process_time()
            quantize(source, output, data, preprocessing=pixels)
            middle = time.process_time()
            evaluate([f"{source}@cpu", f"{output}@cpu"], data, preprocessing=pixels)
            times = f"quantize {middle - start:.2f} s, eval {time.process_time() - middle:.2f} s"
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
            print(f"{samples} samples: {times} of CPU, peak {peak} MiB", flush=True)


if __name__ == "__main__":
    main()
