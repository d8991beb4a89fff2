"""Puts one conversion fault into a random layer of a TFLite file, and scrambles every name.

It edits the flatbuffer and judges the effect with LiteRT, so it shares nothing with the rules that
must then find the fault.
"""

import copy
from dataclasses import dataclass

import numpy as np

from samebits.formats.tflite.schema import DTYPES, operator_name, schema
from samebits.formats.tflite.serialization import AlignedBuffer, opened, pack
from samebits.runners.litert import LiteRt

CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D")
LINEAR = (*CONVOLUTIONS, "FULLY_CONNECTED")
PLANTS = {}


class UnfitError(Exception):
    """This layer cannot have this fault."""


def need(condition):
    if not condition:
        raise UnfitError


def plants(cause, kinds):
    def register(plant):
        PLANTS[cause] = kinds, plant

    return register


class Layer:
    """One operator of an opened model, with the means to spoil it."""

    def __init__(self, model, operator, rng):
        self.model, self.graph, self.operator, self.rng = model, model.subgraphs[0], operator, rng
        self.kind = kind_of(model, operator)
        self.options = operator.builtinOptions
        operator.inputs, operator.outputs = list(operator.inputs), list(operator.outputs)
        self.result = operator.outputs[0]
        self.x, self.y = self.tensor(0), self.graph.tensors[self.result]
        self.quantized = self.x.type != schema.TensorType.FLOAT32

    def tensor(self, position):
        need(position < len(self.operator.inputs) and self.operator.inputs[position] >= 0)
        return self.graph.tensors[self.operator.inputs[position]]

    def data(self, position):
        tensor = self.tensor(position)
        need((data := self.model.buffers[tensor.buffer].data) is not None)
        return np.frombuffer(data, DTYPES[tensor.type].numpy).reshape(tensor.shape)

    def add_tensor(self, like=None, data=None, shape=None):
        tensor = copy.deepcopy(like) if like else schema.TensorT()
        tensor.buffer, tensor.shapeSignature = 0, None
        tensor.shape = list(shape or (tensor.shape if data is None else data.shape))
        if data is not None:
            tensor.type = getattr(schema.TensorType, data.dtype.name.upper())
            tensor.buffer = len(self.model.buffers)
            self.model.buffers.append(AlignedBuffer(np.frombuffer(data.tobytes(), np.uint8)))
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def store(self, position, data):
        """Returns the new tensor. The old one may have other readers."""
        data = np.asarray(data).astype(self.data(position).dtype)
        self.operator.inputs[position] = self.add_tensor(self.tensor(position), data)
        return self.tensor(position)

    def insert(self, kind, inputs, output, options=None, after=False):
        code = getattr(schema.BuiltinOperator, kind)
        self.model.operatorCodes.append(schema.OperatorCodeT(min(code, 127), None, 1, code))
        operator = schema.OperatorT(len(self.model.operatorCodes) - 1, inputs, [output])
        if options:
            operator.builtinOptions = options
            operator.builtinOptionsType = getattr(
                schema.BuiltinOptions, type(options).__name__[:-1]
            )
        self.graph.operators.insert(self.graph.operators.index(self.operator) + after, operator)

    def precede(self, kind, operand, shape):
        """Puts an operator with one constant operand before the layer."""
        moved = self.add_tensor(self.x, shape=list(shape))
        constant = self.add_tensor(data=np.array(operand, np.int32))
        self.insert(kind, [self.operator.inputs[0], constant], moved)
        self.operator.inputs[0] = moved

    def producer(self, index):
        need(found := [x for x in self.graph.operators if index in list(x.outputs)])
        return found[0]


def kind_of(model, operator):
    return operator_name(model.operatorCodes[operator.opcodeIndex])


@plants("bias-scale", LINEAR)
def _(layer):
    need(layer.quantized)
    factor = layer.rng.choice([0.1, 0.3, 0.5, 2, 4, 9])
    scaled = np.rint(layer.data(2) * factor)
    need(abs(scaled).max() < 2**30)
    bias = layer.store(2, scaled)
    if layer.rng.random() < 0.7:  # the file may or may not own up to the scale
        bias.quantization.scale = np.float32(bias.quantization.scale) / np.float32(factor)


@plants("bias-type", LINEAR)
def _(layer):
    need(layer.quantized and layer.data(2).dtype == np.int32)
    real = layer.data(2) * np.float32(layer.tensor(2).quantization.scale)
    layer.store(2, real.astype(np.float32).view(np.int32))


@plants("bias-missing", LINEAR)
def _(layer):
    layer.store(2, layer.data(2) * 0)


@plants("bias-permuted", LINEAR)
def _(layer):
    bias = layer.data(2)
    need(len(bias) > 2)
    layer.store(2, np.roll(bias, 1) if layer.rng.random() < 0.5 else layer.rng.permutation(bias))


@plants("bias-after-requantize", LINEAR)
def _(layer):
    need(layer.x.type == schema.TensorType.INT8)
    real = layer.data(2) * np.float32(layer.tensor(2).quantization.scale)
    need(real.any())
    layer.store(2, layer.data(2) * 0)
    step = abs(real).max() / 127
    late = layer.add_tensor(layer.y, np.rint(real / step).astype(np.int8))
    q = layer.graph.tensors[late].quantization
    q.scale, q.zeroPoint, q.min, q.max = [step], [0], None, None
    early = layer.operator.outputs[0] = layer.add_tensor(layer.y)
    options = schema.AddOptionsT(layer.options.fusedActivationFunction)
    layer.insert("ADD", [early, late], layer.result, options, after=True)


@plants("zero-point", LINEAR)
def _(layer):
    need(layer.quantized)
    weights, shift = layer.data(1).astype(np.int32), int(layer.rng.choice([-40, -9, 7, 25]))
    if weights.min() >= 0:  # uint8 weights have a zero point to get wrong
        q = layer.store(1, weights).quantization
        need(0 <= q.zeroPoint[0] + shift < 256)
        q.zeroPoint = [q.zeroPoint[0] + shift]
        return
    # The input is relabelled with another zero point, which a RESHAPE lets through.
    need(layer.x.type == schema.TensorType.INT8)
    need(-128 <= (zero_point := layer.x.quantization.zeroPoint[0] + shift) < 128)
    layer.precede("RESHAPE", layer.x.shape, layer.x.shape)
    layer.tensor(0).quantization.zeroPoint = [zero_point]


@plants("per-channel", LINEAR)
def _(layer):
    need(layer.quantized and len(scales := layer.tensor(1).quantization.scale) > 1)
    one = layer.rng.choice([scales[0], max(scales)])
    layer.store(1, layer.data(1)).quantization.scale = np.full(len(scales), one, np.float32)
    steps = np.full(len(scales), one * layer.x.quantization.scale[0], np.float32)
    layer.store(2, layer.data(2)).quantization.scale = steps


@plants("weight-layout", LINEAR)
def _(layer):
    weights = layer.data(1)
    orders = {"CONV_2D": [(0, 3, 1, 2), (1, 2, 3, 0)], "DEPTHWISE_CONV_2D": [(3, 0, 1, 2)]}
    order = layer.rng.choice(orders.get(layer.kind, [(1, 0)]))
    need(weights.shape[-1] > 1)
    layer.store(1, weights.transpose(order).reshape(weights.shape))


@plants("flatten-order", ["FULLY_CONNECTED"])
def _(layer):
    shape = list(layer.x.shape)
    if len(shape) == 2:
        reshape = layer.producer(layer.operator.inputs[0])
        need(kind_of(layer.model, reshape) == "RESHAPE")
        shape = list(layer.graph.tensors[reshape.inputs[0]].shape)
    weights = layer.data(1)
    need(len(shape) == 4 and np.prod(shape[1:]) == weights.shape[1])
    layer.store(1, weights.reshape(-1, *shape[1:]).transpose(0, 3, 1, 2).reshape(weights.shape))


@plants("padding", CONVOLUTIONS)
def _(layer):
    options, kernel = layer.options, layer.data(1).shape[1:3]
    need(options.padding == schema.Padding.SAME and options.dilationHFactor == 1)
    axes = zip(layer.x.shape[1:3], layer.y.shape[1:3], kernel, (options.strideH, options.strideW))
    totals = [max((out - 1) * stride + k - size, 0) for size, out, k, stride in axes]
    need(min(totals) > 0)
    pairs = [(0, 0), *((total // 2 + 1, total - total // 2 - 1) for total in totals), (0, 0)]
    layer.precede("PAD", pairs, [size + sum(pair) for size, pair in zip(layer.x.shape, pairs)])
    options.padding = schema.Padding.VALID


@plants("activation", (*LINEAR, "ADD"))
def _(layer):
    kinds = schema.ActivationFunctionType
    others = {kinds.NONE, kinds.RELU, kinds.RELU6} - {layer.options.fusedActivationFunction}
    layer.options.fusedActivationFunction = int(layer.rng.choice(sorted(others)))


@plants("channel-order", ["CONV_2D"])
def _(layer):
    layer.store(1, layer.data(1)[..., ::-1])


@plants("input-layout", CONVOLUTIONS)
def _(layer):
    batch, height, width, channels = shape = list(layer.x.shape)
    need(height * width > 1 and channels > 1)
    layer.precede("TRANSPOSE", (0, 3, 1, 2), (batch, channels, height, width))
    layer.precede("RESHAPE", shape, shape)


@plants("axis", ["SOFTMAX"])
def _(layer):
    shape = list(layer.x.shape)
    order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
    layer.precede("TRANSPOSE", order, swapped := [shape[axis] for axis in order])
    inner = layer.operator.outputs[0] = layer.add_tensor(layer.y, shape=swapped)
    back = layer.add_tensor(data=np.array(order, np.int32))
    layer.insert("TRANSPOSE", [inner, back], layer.result, after=True)


@plants("resize-mode", ["RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"])
def _(layer):
    flags = [(False, False), (True, False), (False, True)][layer.rng.integers(3)]
    layer.options = schema.ResizeBilinearOptionsT(*flags)
    layer.insert("RESIZE_BILINEAR", layer.operator.inputs, layer.result, layer.options)
    layer.graph.operators.remove(layer.operator)


@plants("fp16", LINEAR)
def _(layer):
    need(not layer.quantized and layer.data(1).dtype == np.float32)
    layer.store(1, layer.data(1).astype(np.float16))


@dataclass
class Planted:
    """`names` are those of the faulty layer's results, and `old_name` its result's before."""

    content: bytes
    names: set
    old_name: str


def _scramble(model, rng):
    model.signatureDefs = None
    for graph in model.subgraphs:
        for tensor, number in zip(graph.tensors, rng.permutation(len(graph.tensors))):
            tensor.name = f"x{number * 2654435761 % 2**32:08x}"


def _result(content, name, inputs):
    runtime = LiteRt(content, kernels="optimized", watch=[name])
    runtime.run(inputs)
    return runtime.watched()[name].astype(np.float64)


def plant(content, cause, inputs, rng, attempts=12):
    """The model with `cause` in a layer where it shows on `inputs`, or None if none was found."""
    kinds, spoil = PLANTS[cause]
    sound = opened(content)
    names = [(tensor.name or b"").decode() for tensor in sound.subgraphs[0].tensors]
    operators = sound.subgraphs[0].operators
    places = [at for at, operator in enumerate(operators) if kind_of(sound, operator) in kinds]
    _scramble(sound, rng)
    for place in rng.choice(places, attempts) if places else ():
        model = opened(content)
        layer = Layer(model, model.subgraphs[0].operators[place], rng)
        try:
            spoil(layer)
            _scramble(model, rng)
            spoiled, name = pack(model), layer.y.name
            after = _result(spoiled, name, inputs)
        except (UnfitError, RuntimeError):  # LiteRT refuses some faults, which is no test of diff
            continue
        before = _result(pack(sound), sound.subgraphs[0].tensors[layer.result].name, inputs)
        visible = 3 if layer.quantized else np.ptp(before) * (3e-5 if cause == "fp16" else 1e-3)
        if abs(after - before).max() > visible:
            inner = layer.graph.tensors[layer.operator.outputs[0]].name
            return Planted(spoiled, {name, inner}, names[layer.result])
    return None
