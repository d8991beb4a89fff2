"""Prints each seed on which `diff` is wrong.

python -m tests.tools.diagnose.twins.trial FIRST LAST
"""

import copy
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from samebits import diff
from samebits.runners.litert import LiteRt
from samebits.runners.onnxruntime import OnnxRuntime
from tests.tools.diagnose.twins.design import Design
from tests.tools.diagnose.twins.faults import FAULTS
from tests.tools.diagnose.twins.to_onnx import OnnxWriter, channels_first
from tests.tools.diagnose.twins.to_tflite import TfliteWriter

_STYLES = (
    *("unsigned", "implied clamps", "per tensor", "matmul", "batch norm", "reversed outputs"),
    *("channels first", "integer ends", "separate clamps", "explicit padding", "no reshape"),
    *("bias follows scales", "dense as convolution", "split convolutions", "separate bias"),
    "pool for mean",
)
_FIXED = {"sigmoid": (1 / 256, -128), "softmax": (1 / 256, -128), "tanh": (1 / 128, 0)}
_VISIBLE_STEPS = 6


def calibrated(design, samples, margin=1.0):
    writer, names, scales = OnnxWriter(design), list(design.layers)[1:], {}
    runtime = OnnxRuntime(writer.content(names))
    seen = zip(*([x, *runtime.run({"input0": x})] for x in samples))
    for layer, values in zip(design.layers.values(), seen):
        low, high = margin * min(np.min(values), 0), margin * max(np.max(values), 1e-3)
        high = min(high, 6) if layer.clamp == "relu6" else high
        scale = float(np.float32((high - low) / 255))
        scales[layer.name] = _FIXED.get(layer.kind, (scale, round(-128 - low / scale)))
        if layer.kind in ("max_pool", "average_pool", "resize"):
            scales[layer.name] = scales[layer.inputs[0]]
    return scales


@dataclass
class Twins:
    """`planted` has the name of each fault of `spoiled`, by its layer."""

    original: OnnxWriter
    sound: TfliteWriter
    spoiled: TfliteWriter
    x: np.ndarray
    planted: dict
    description: str


def _tensors(writer, x):
    """The input, and the output of each layer in LiteRT, as they are stored."""
    fed, names = writer.fed, {layer: y.name for layer, y in writer.results.items()}
    x = x if x.ndim < 4 or "channels first" in writer.style else x.transpose(0, 2, 3, 1)
    if fed.scale:
        x = np.clip(np.rint(x / fed.scale) + fed.zero_point, -128, 127).astype(np.int8)
    runtime = LiteRt(writer.content(), kernels="optimized", watch=names.values())
    runtime.run({"x": (x := np.ascontiguousarray(x))})
    return x, {layer: runtime.watched()[name] for layer, name in names.items()}


def twins(seed, count=None):
    """Every fourth seed has no fault, and another has two. Each is kept only if it shows."""
    design = Design(rng := np.random.default_rng(seed))
    shape = channels_first(design.layers["input0"].shape)
    samples = np.float32(
        rng.uniform(-1, 1, (24, *shape)) + rng.normal(0, 0.3, (24, *[1] * len(shape)))
    )
    style = frozenset(x for x in _STYLES if rng.random() < 0.3)
    types = design.pick("float/float", "float/int8", "int8/int8", "int8/int8", "int8/other")
    mine = calibrated(design, samples) if types.startswith("int8") else None
    theirs = (
        None if types == "float/float" else calibrated(design, samples, 1 + ("other" in types) / 5)
    )
    spoiled, planted, x = copy.deepcopy(design), {}, samples[0]
    _, expected = _tensors(sound := TfliteWriter(design, theirs, style), x)
    for _ in range(200):
        if len(planted) == ((0, 1, 1, 2)[seed % 4] if count is None else count):
            break
        _, kinds, spoil = FAULTS[name := design.pick(*FAULTS)]
        places = [x for x in design.layers.values() if x.kind in kinds and x.name not in planted]
        if not places:
            continue
        alone = copy.deepcopy(design)
        layer = alone.layers[design.pick(*places).name]
        if spoil(layer, alone) is False:
            continue
        try:
            found = _tensors(TfliteWriter(alone, theirs, style), x)[1][layer.name]
        except (RuntimeError, ValueError):  # LiteRT refuses some faults, which is no test of diff
            continue
        wanted = expected[layer.name].astype(np.float64)
        if abs(found - wanted).max() > (_VISIBLE_STEPS if theirs else np.ptp(wanted) / 100):
            spoiled.layers[layer.name], planted[layer.name] = layer, name
    a, b = OnnxWriter(design, mine, style), TfliteWriter(spoiled, theirs, style)
    description = f"{seed}: {types} {planted} {sorted(style)}"
    return Twins(a, sound, b, x, planted, description)


def between_files(pair):
    """Like each way to compare, it gives the report, and the layer of each fault in it."""
    a = pair.original.content(pair.original.design.outputs)
    report = diff(a, pair.spoiled.content(), inputs={"input0": pair.x})
    return report, [pair.spoiled.owners.get(x.b_tensor) for x in report.faults]


def faulty_first(pair):
    b, fed = pair.original.content(pair.original.design.outputs), _tensors(pair.sound, pair.x)[0]
    report = diff(pair.spoiled.content(), b, inputs={pair.spoiled.fed.name: fed})
    return report, [pair.spoiled.owners.get(x.a_tensor) for x in report.faults]


def on_a_device(pair):
    fed, tensors = _tensors(pair.spoiled, pair.x)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "m.tflite")).write_bytes(pair.sound.content())
        (dump := Path(folder, "dump")).mkdir()
        for layer, y in tensors.items():
            y.tofile(dump / pair.sound.results[layer].name)
        report = diff(f"{path}@dump:{dump}", inputs={pair.sound.fed.name: fed})
    return report, [pair.sound.owners.get(x.b_tensor) for x in report.faults]


WAYS = (between_files, faulty_first, on_a_device)


def mistakes(pair, report, layers, is_dump):
    """Each is `alarm` for a sound layer, `missed`, `unnamed`, or `wrong` for another cause."""
    named = {}
    for finding, layer in zip(report.faults, layers):
        named.setdefault(layer, set()).add(finding.cause)
    found = ["alarm" for layer in named if layer not in pair.planted]
    for layer, name in pair.planted.items():
        # A dump does not show which weights the device has, so they cannot be substituted.
        is_hidden = is_dump and name in ("one_filter_replaced", "other_bias")
        if (causes := named.get(layer)) != {"unknown" if is_hidden else FAULTS[name][0]}:
            found.append(
                "missed" if not causes else "unnamed" if causes == {"unknown"} else "wrong"
            )
    return found


def judged(seed):
    pair, way = twins(seed), WAYS[seed % len(WAYS)]
    report, layers = way(pair)
    lines = [f"{way.__name__} {pair.description}"]
    for x, layer in zip(report.faults, layers):
        lines.append(f"    {x.cause} at {layer}: {x.explanation} {x.error}")
    return mistakes(pair, report, layers, way is on_a_device), "\n".join(lines)


if __name__ == "__main__":
    tally = Counter()
    for seed in range(*map(int, sys.argv[1:])):
        wrong, story = judged(seed)
        tally.update([*{*wrong}, "trials", *["right"] * (not wrong)])
        if wrong:
            print(*wrong, story, flush=True)
    print(dict(tally))
