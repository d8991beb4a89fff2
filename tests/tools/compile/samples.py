"""Small models for libraries, with their inputs. None of them needs the corpus."""

import secrets
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from samebits import tosa
from samebits.backends.executable import GraphSignature, Recipe
from samebits.backends.reference import ReferenceExecutable
from samebits.inputs.files import random_inputs
from samebits.ir import DType, Graph, State, TensorType, Value, constant
from samebits.tools.compile.models import LibraryModel
from samebits.tools.compile.self_test import record_self_test
from tests.support.random_graphs import SPECIAL_FLOATS, RandomGraph
from tests.support.tflite_models import const, op, tensor, tflite_model

# Rounding the sum to a double first gets both wrong: one is subnormal, and the other a tie.
HARD_FMAS = {
    (0x97000800, 0x1CFFF001, 0x00010002): 0x00010001,
    (0x39800001, 0x397FFFFE, 0x3F800001): 0x3F800001,
}


@dataclass
class Sample:
    model: LibraryModel
    inputs: list[np.ndarray]

    @staticmethod
    def of_model(model):
        return Sample(model, list(random_inputs(model.inputs).values()))

    @staticmethod
    def of_graph(name, graph, inputs):
        found, expected = GraphSignature.of(graph), record_self_test(graph, secrets.token_hex())
        model = LibraryModel(name, graph, found.inputs, found.outputs, None, expected)
        return Sample(model, inputs)

    @cached_property
    def expected(self):
        recipe = Recipe(secrets.token_hex(), lambda: self.model.graph)
        return ReferenceExecutable(recipe).run(self.inputs)


def arithmetic(count=512):
    """Each float primitive, on special values and on random bit patterns."""
    rng, inputs, parameters, outputs = np.random.default_rng(0), [], [], []
    for dtype in (DType.FLOAT32, DType.FLOAT64):
        data = np.frombuffer(rng.bytes(3 * count * dtype.size), dtype.numpy).reshape(3, -1).copy()
        data[:, :128] = rng.standard_normal((3, 128))
        data[:, 128:256] = rng.choice(SPECIAL_FLOATS, (3, 128))
        tiny = float(np.finfo(dtype.numpy).smallest_normal)
        data[:, 256:384] = rng.standard_normal((3, 128)) * [[tiny**0.5], [tiny**0.5], [tiny / 4]]
        data[:2, 384:448] = rng.standard_normal((2, 64)) * [[tiny**0.5], [2 / tiny**0.5]]
        if dtype is DType.FLOAT32:
            data[:, : len(HARD_FMAS)] = np.array(list(HARD_FMAS), np.uint32).T.view(np.float32)
        a, b, c = (Value(TensorType(dtype, (count,))) for _ in range(3))
        inputs += list(data)
        parameters += a, b, c
        outputs += tosa.fma(a, b, c), tosa.add(tosa.mul(a, b), c), tosa.divide(a, b)
        outputs += (f(a) for f in (tosa.sqrt, tosa.rint, tosa.floor, tosa.exp, tosa.tanh))
        outputs += tosa.maximum(a, b), tosa.minimum(a, b), tosa.Clamp(0, 6)(a)
        outputs += (tosa.cast(a, to) for to in (DType.FLOAT16, DType.INT32, DType.INT64))
    sample = Sample.of_graph("arithmetic", Graph.of(parameters, outputs), inputs)
    assert sample.expected[0][: len(HARD_FMAS)].view(np.uint32).tolist() == [*HARD_FMAS.values()]
    return sample


def counter():
    """State and a loop: each run doubles the state plus the input, until that passes 1000."""
    x, before = (Value(TensorType(DType.INT32, (1,))) for _ in range(2))
    (total,) = tosa.while_loop(
        lambda value: [tosa.greater(constant([1000], DType.INT32), value)],
        lambda value: [tosa.add(value, value)],
        [tosa.add(tosa.add(before, x), 1)],
    )
    state = State("total", np.array([2], np.int32), before, total)
    graph = Graph({"step": x}, {"total": total}, (state,))
    return Sample.of_graph("counter", graph, [np.array([4], np.int32)])


def random_layers(seed, dtype, **options):
    case = RandomGraph(seed, dtype, **options)
    return Sample.of_graph(f"{dtype} layers {seed}", case.graph, case.inputs)


def classifier(names=("image", "scores"), batch=1):
    """The bytes of an int8 TFLite network, whose batch size is open."""
    rng, signature = np.random.default_rng(1), {"shapeSignature": [-1, 12, 12, 3]}

    def layer(kind, x, shape, axis, y, **options):
        scales = rng.uniform(0.5, 1, shape[axis]) / 60 / np.sqrt(np.prod(shape) / shape[axis])
        weights = const(rng.integers(-127, 128, shape, np.int8), scales, [0] * len(scales), axis)
        offsets = rng.integers(-500, 500, len(scales), np.int32)
        bias = const(offsets, scales * x.scale, [0] * len(scales))
        return op(kind, [x, weights, bias], y, **options)

    image = tensor("int8", [batch, 12, 12, 3], 0.02, -3, name=names[0], **signature)
    edges = tensor("int8", [batch, 6, 6, 16], 0.02, -128, name="block/edges")
    spread = tensor("int8", [batch, 6, 6, 16], 0.03, 5, name="block/spread")
    mixed = tensor("int8", [batch, 6, 6, 24], 0.04, -7, name="mixed")
    scores = tensor("int8", [batch, 10], 0.03, 2, name=names[1])
    strided = {"strideH": 2, "strideW": 2, "fusedActivationFunction": "RELU"}
    return tflite_model(
        layer("CONV_2D", image, (16, 3, 3, 3), 0, edges, **strided),
        layer("DEPTHWISE_CONV_2D", edges, (1, 3, 3, 16), 3, spread, depthMultiplier=1),
        layer("CONV_2D", spread, (24, 1, 1, 16), 0, mixed),
        layer("FULLY_CONNECTED", mixed, (10, 864), 0, scores),
    )
