"""Many planted faults in real models.

    python -m tests.tools.diagnose.campaign [TRIALS [SEED [FIRST]]]

Faults of a file are found by comparing it with the original, in ONNX or TFLite. Some trials instead
present the spoiled file's tensors as a device's dump of the sound one.
"""

import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from samebits import diff
from samebits.formats.tflite.serialization import opened
from samebits.formats.tflite.surgery import tensor_names
from samebits.formats.tflite.writer import write_tflite
from samebits.inputs.files import default_shape, random_inputs
from samebits.loader import Source
from samebits.runners.litert import LiteRt
from tests.support import corpus
from tests.tools.diagnose.planter import PLANTS, plant

MODELS = (
    *("kws_int8", "resnet8_int8", "vww_int8", "ad_int8", "micro_speech_int8", "ds_cnn_s_int16x8"),
    *("person_detect_int8_fixed", "mobilenet_v1_025_128_uint8", "resnet8_float", "vww_float"),
    *("micro_kws_qdq_int8", "micro_kws_qop_int8", "micro_kws_float", "mnist_opset8"),
)
WITH_RESIZING = "yunet_n_320"


@dataclass(frozen=True)
class Outcome:
    """`wrong` holds the causes that were reported as proved, and were not planted.

    A fault is `unshown` if no input brought it to an output, and the inconclusive report names its
    layer and its cause.
    """

    cause: str
    model: str
    dumped: bool
    found: bool
    unshown: bool
    wrong: tuple
    report: object


@cache
def _loaded(name):
    """The model's path, itself or its conversion as TFLite, and an input."""
    source = Source(path := corpus.model(name))
    content = source.content
    if source.model.format == "onnx":
        shapes = {info.name: default_shape(info) for info in source.model.inputs}
        content = write_tflite(source.legalized(source.model.read(shapes))).content
    return path, content, random_inputs(source.model.inputs, seed=1)


def dump(folder, sound, spoiled, inputs):
    """The tensors that `spoiled` computes, in files that are named by their index in `sound`."""
    names = tensor_names(spoiled)[: len(tensor_names(sound))]
    operators = opened(spoiled).subgraphs[0].operators
    computed = {names[at] for x in operators for at in x.outputs if at < len(names)}
    runtime = LiteRt(spoiled, kernels="optimized", watch=computed)
    runtime.run(inputs)
    folder.mkdir()
    for name, tensor in runtime.watched().items():
        np.save(Path(folder, f"{names.index(name)}.npy"), tensor)


def run_trial(cause, rng, dumped=False):
    for name in [WITH_RESIZING] if cause == "resize-mode" else rng.permutation(MODELS):
        path, content, inputs = _loaded(name)
        if planted := plant(content, cause, inputs, rng):
            break
    else:
        raise AssertionError(f"no model has a place for {cause}")
    with tempfile.TemporaryDirectory() as folder:
        other = Path(folder, "b.tflite")
        other.write_bytes(content if dumped else planted.content)
        if dumped:
            dump(Path(folder, "dump"), content, planted.content, inputs)
            report = diff(f"{other}@litert-opt", f"@dump:{folder}/dump", inputs=inputs)
        else:
            report = diff(path, f"{other}@litert-opt", inputs=inputs)
    names = {planted.old_name} if dumped else planted.names
    claims = [x for x in report.findings if x.cause != "rounding"]
    right = [x.cause == cause and x.b_tensor in names and x.proved for x in claims]
    wrong = tuple(x.cause for x, ok in zip(claims, right) if x.proved and not ok)
    unshown = any(x.startswith(f"At {y} ({cause}):") for x in report.lacking for y in names)
    return Outcome(cause, name, dumped, bool(right and right[0]), unshown, wrong, report)


def campaign(trials, seed=0, start=0):
    """Every fourth round of the causes goes through dumps."""
    for number in range(start, trials):
        cause = list(PLANTS)[number % len(PLANTS)]
        dumped = number // len(PLANTS) % 4 == 3
        yield run_trial(cause, np.random.default_rng([seed, number]), dumped)


if __name__ == "__main__":
    tally = Counter()
    for outcome in campaign(*map(int, sys.argv[1:] or [200])):
        tally.update(trials=1, found=outcome.found, unshown=outcome.unshown)
        tally.update(wrong=bool(outcome.wrong))
        if outcome.wrong or not outcome.found:
            print(outcome.cause, outcome.model, "dumped" * outcome.dumped, outcome.report.verdict)
            for x in outcome.report.faults[:4]:
                print(f"    {x.cause} in {x.operator}: {x.explanation} {x.error}", flush=True)
        if tally["trials"] % len(PLANTS) == 0:
            print(dict(tally), flush=True)
    print(dict(tally))
