"""Following the commands that `diff` prints, with a device that only runs the file it is given.

    python -m tests.tools.diagnose.rounds [TRIALS [SEED [MODEL...]]]

The device is LiteRT or ONNX Runtime with one layer spoiled. It shows nothing but the file's
outputs, which it writes as raw files by position. A model written as NAME+ gets `planter`'s faults.
"""

import shlex
import sys
import tempfile
import time
from collections import Counter
from contextlib import chdir
from itertools import islice
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from samebits.formats.tflite.serialization import opened, pack
from samebits.formats.tflite.surgery import output_indices, tensor_names, with_outputs
from samebits.inputs.files import random_inputs
from samebits.loader import Source
from samebits.runners.litert import LiteRt
from samebits.runners.onnxruntime import NO_PAIR_SATURATION, OnnxRuntime
from tests.support import corpus
from tests.support.command import samebits
from tests.tools.diagnose.planter import PLANTS, plant

MODELS = (
    *("kws_int8+", "resnet8_int8+", "vww_int8+", "vww_float+", "mobilenet_v1_025_128_uint8"),
    *("yunet_n_320", "ultraface_rfb_320_opset9", "mobilenet_v2_224_qdq_int8"),
)


def _scrambled(weights, axis=0):
    """One in four channels gets another's weights, which no cause describes."""
    spoiled = np.moveaxis(weights.copy(), axis, 0)
    spoiled[::4] = np.roll(spoiled, 1, axis=0)[::4]
    return np.moveaxis(spoiled, 0, axis)


class TfliteDevice:
    """`layers` has the names by which each layer that could be spoiled may be reported."""

    def __init__(self, content):
        graph, names = opened(content).subgraphs[0], tensor_names(content)
        linear = (x for x in graph.operators if len(x.inputs) == 3 and min(x.inputs) >= 0)
        self._operators = [x for x in linear if len(graph.tensors[x.inputs[1]].shape) > 1]
        self.layers = [{names[x.outputs[0]]} for x in self._operators]

    def run(self, content, inputs, layer=None):
        model = opened(content)
        if layer is not None:
            weights = model.subgraphs[0].tensors[self._operators[layer].inputs[1]]
            buffer = model.buffers[weights.buffer]
            stored = buffer.data.reshape(*weights.shape, -1)
            axis = 3 if len(weights.shape) == 4 and weights.shape[0] == 1 else 0
            buffer.data = _scrambled(stored, axis).ravel()
        return LiteRt(pack(model)).run(inputs)


class PlantedDevice:
    """Has the faults of `planter`, which are often only a few quantisation steps."""

    def __init__(self, content, inputs, trials, rng):
        causes = (x for x in rng.permutation([*PLANTS] * trials) if x != "fp16")
        planted = (plant(content, cause, inputs, rng) for cause in causes)
        self._planted = list(islice(filter(None, planted), trials))
        self.layers = [{x.old_name} for x in self._planted]

    def run(self, content, inputs, layer=None):
        if layer is not None:
            content = with_outputs(self._planted[layer].content, output_indices(content))
        return LiteRt(content, kernels="optimized").run(inputs)


class OnnxDevice:
    def __init__(self, content):
        graph = onnx.ModelProto.FromString(content).graph
        stored, self._weights, self.layers = {x.name for x in graph.initializer}, [], []
        sources = {x.output[0]: x.input[0] for x in graph.node if x.op_type == "DequantizeLinear"}
        kinds = ("Relu", "Clip", "BatchNormalization", "QuantizeLinear")
        fused = [
            x
            for x in graph.node
            if x.op_type in kinds or (x.op_type == "Add" and stored & {*x.input})
        ]
        for node in (x for x in graph.node if x.op_type in ("Conv", "Gemm", "MatMul")):
            if (weights := sources.get(node.input[1], node.input[1])) in stored:
                names = {node.output[0]}
                for later in fused:
                    names |= {later.output[0]} if names & {*later.input} else set()
                self._weights.append(weights)
                self.layers.append(names)

    def run(self, content, inputs, layer=None):
        model = onnx.ModelProto.FromString(content)
        for tensor in model.graph.initializer:
            if layer is not None and tensor.name == self._weights[layer]:
                spoiled = _scrambled(numpy_helper.to_array(tensor))
                tensor.CopyFrom(numpy_helper.from_array(spoiled, tensor.name))
        return OnnxRuntime(model.SerializeToString(), config=NO_PAIR_SATURATION).run(inputs)


def device_for(path):
    return (OnnxDevice if path.suffix == ".onnx" else TfliteDevice)(path.read_bytes())


def follow(path, device, layer, inputs):
    """The number of runs on the device, the first included, and the last report's text."""

    def run(model, folder):
        Path(folder).mkdir()
        for position, y in enumerate(device.run(Path(model).read_bytes(), inputs, layer)):
            y.tofile(Path(folder, f"output_{position}.bin"))

    np.savez("my input.npz", **inputs)
    run(path, "first")
    arguments = ["diff", f"{path}@dump:first", "--input", "my input.npz"]
    for rounds in range(1, 7):
        outcome = samebits(*arguments)
        assert outcome.status < 2, outcome.stderr
        lines = (line for line in outcome.stdout.splitlines() if line.startswith("    samebits "))
        if not (commands := [shlex.split(line)[1:] for line in lines]):
            return rounds, outcome.stdout
        instrument, arguments = commands
        assert samebits(*instrument).status == 0
        run(*arguments[1].split("@dump:"))
    raise AssertionError("the commands never end")


def blamed(text):
    """The tensors that a report's faults name, if it has narrowed each to one layer."""
    rows = (line.split(maxsplit=1) for line in text.splitlines() if line.startswith("   B  "))
    return set() if "The fault lies in" in text else {name for _, name in rows}


def main(trials=6, seed=1, *models):
    for name in models or MODELS:
        path, rng = corpus.model(name.rstrip("+")), np.random.default_rng(int(seed))
        inputs, started = random_inputs(Source(path).model.inputs, 1), time.process_time()
        device, tally = device_for(path), Counter()
        if name.endswith("+"):
            device = PlantedDevice(path.read_bytes(), inputs, int(trials), rng)
        sound = device.run(path.read_bytes(), inputs)
        chosen = rng.permutation(len(device.layers))[: int(trials)]
        for layer in (None, *chosen):
            spoiled = device.run(path.read_bytes(), inputs, layer)
            if layer is not None and all(map(np.array_equal, sound, spoiled)):
                tally["no output moves"] += 1
                continue
            with tempfile.TemporaryDirectory() as folder, chdir(folder):
                rounds, text = follow(path, device, layer, inputs)
            if layer is None:
                outcome = f"healthy: {text.split()[0]}"
            else:
                outcome = "found" if set() < blamed(text) <= device.layers[layer] else "MISSED"
            tally[f"{outcome} in {rounds}"] += 1
            if outcome in ("MISSED", "healthy: DIVERGED"):
                print(layer, layer is not None and device.layers[layer], text)
        seconds = time.process_time() - started
        print(f"{name}, {len(device.layers)} layers, {seconds:.0f} s: {dict(tally)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
