"""Small TFLite models, made straight from the schema and so independent of our own writer.

x, y = tensor("int8", [1, 4], 0.1, 3), tensor("int8", [1, 2], 0.2)
weights = const(np.ones((2, 4), np.int8), scale=[0.1, 0.2])
model = tflite_model(op("FULLY_CONNECTED", [x, weights, None], y, keepNumDims=True))
"""

import re
from dataclasses import dataclass, field

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

_OPTIONS = {
    "AVERAGE_POOL_2D|MAX_POOL_2D|L2_POOL_2D": "Pool2D",
    "MEAN|SUM|REDUCE_.*": "Reducer",
    "CONV_3D_TRANSPOSE": "Conv3D",
    "UNIDIRECTIONAL_SEQUENCE_RNN": "SequenceRNN",
    "RANDOM_.*|MULTINOMIAL": "Random",
    "L2_NORMALIZATION": "L2Norm",
    "MAXIMUM|MINIMUM": "MaximumMinimum",
}
_NEUTRAL = {"strideH": 1, "strideW": 1, "beta": 1.0}


@dataclass(eq=False)
class Tensor:
    """`dtype` is a name in the schema. `fields` are set on its `TensorT` as they are."""

    dtype: str
    shape: tuple
    scale: object = None
    zero_point: object = 0
    axis: int = 0
    data: bytes | None = None
    name: str | None = None
    fields: dict = field(default_factory=dict)


@dataclass(eq=False)
class Operator:
    kind: str
    inputs: list
    outputs: list
    options: dict
    intermediates: list
    version: int


@dataclass(eq=False)
class Subgraph:
    operators: list
    inputs: list
    outputs: list


def tensor(dtype, shape, scale=None, zero_point=0, axis=0, name=None, **fields):
    dtype = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    return Tensor(dtype.upper(), tuple(shape), scale, zero_point, axis, None, name, fields)


def const(array, scale=None, zero_point=0, axis=0, name=None, **fields):
    """Python numbers and lists become int32 or float32."""
    if not isinstance(array, np.ndarray | np.generic):
        array = np.asarray(array)
        array = array.astype({"i": np.int32, "f": np.float32}.get(array.dtype.kind, array.dtype))
    made = tensor(array.dtype, array.shape, scale, zero_point, axis, name, **fields)
    made.data = array.tobytes()
    return made


def op(kind, inputs, outputs, intermediates=(), version=1, **options):
    """An input may be a `Tensor`, None, or anything that `const` takes.

    Options have the names of the schema's Python classes, and enumerations may be given by name:
    `padding="VALID"`. Strides and beta are 1 unless given. A kind that the schema lacks is custom.
    """
    inputs = [x if x is None or isinstance(x, Tensor) else const(x) for x in inputs]
    outputs = [outputs] if isinstance(outputs, Tensor) else list(outputs)
    return Operator(kind, inputs, outputs, options, list(intermediates), version)


def subgraph(*operators, inputs=None, outputs=None):
    """By default the inputs are what nothing writes, and the outputs are what nothing reads."""
    read = dict.fromkeys(x for operator in operators for x in operator.inputs if x)
    written = dict.fromkeys(y for operator in operators for y in operator.outputs)
    if inputs is None:
        inputs = [
            x for x in read if x not in written and x.data is None and "isVariable" not in x.fields
        ]
    if outputs is None:
        outputs = [y for y in written if y not in read]
    return Subgraph(list(operators), list(inputs), list(outputs))


def tflite_model(*operators, inputs=None, outputs=None, subgraphs=()):
    """The bytes of a model. `subgraphs` are numbered from 1."""
    model = schema.ModelT()
    model.version, model.buffers, model.operatorCodes = 3, [schema.BufferT()], []
    graphs = [subgraph(*operators, inputs=inputs, outputs=outputs), *subgraphs]
    model.subgraphs = [_subgraph_table(model, graph) for graph in graphs]
    return pack(model)


def pack(model):
    builder = flatbuffers.Builder(0)
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def edited(content, change):
    """The model in `content` after `change(model)`, which is given its `ModelT`."""
    model = schema.ModelT.InitFromPackedBuf(content, 0)
    change(model)
    return pack(model)


class _AlignedBuffer(schema.BufferT):
    def Pack(self, builder):
        builder.Prep(16, len(self.data))  # kernels read weights through typed pointers
        return super().Pack(builder)


def _subgraph_table(model, graph):
    table, indices = schema.SubGraphT(), {None: -1}
    table.tensors, table.operators = [], []

    def numbered(tensors):
        for x in tensors:
            if x not in indices:
                indices[x] = len(table.tensors)
                table.tensors.append(_tensor_table(model, x, f"t{indices[x]}"))
        return [indices[x] for x in tensors]

    table.inputs = numbered(graph.inputs)
    for operator in graph.operators:
        entry = _operator_table(model, operator)
        entry.inputs, entry.outputs = numbered(operator.inputs), numbered(operator.outputs)
        entry.intermediates = numbered(operator.intermediates) or None
        table.operators.append(entry)
    table.outputs = numbered(graph.outputs)
    return table


def _tensor_table(model, x, name):
    table = schema.TensorT()
    table.name, table.shape = x.name or name, list(x.shape)
    table.type = getattr(schema.TensorType, x.dtype)
    if x.scale is not None:
        table.quantization = q = schema.QuantizationParametersT()
        q.scale = np.ravel(x.scale).astype(np.float32)
        q.zeroPoint = np.broadcast_to(np.ravel(x.zero_point), q.scale.shape).astype(np.int64)
        q.quantizedDimension = x.axis
    if x.data is not None:
        table.buffer = len(model.buffers)
        model.buffers.append(_AlignedBuffer())
        model.buffers[-1].data = np.frombuffer(x.data, np.uint8)
    vars(table).update(x.fields)
    return table


def _operator_table(model, operator):
    code, table = schema.OperatorCodeT(), schema.OperatorT()
    code.builtinCode = getattr(schema.BuiltinOperator, operator.kind, schema.BuiltinOperator.CUSTOM)
    code.deprecatedBuiltinCode, code.version = min(code.builtinCode, 127), operator.version
    table.opcodeIndex = len(model.operatorCodes)
    model.operatorCodes.append(code)
    if code.builtinCode == schema.BuiltinOperator.CUSTOM:
        code.customCode = operator.kind
        raw = operator.options.get("raw") or flexbuffers.Dumps(operator.options)
        table.customOptions = np.frombuffer(raw, np.uint8)
        return table

    stem = next((s for k, s in _OPTIONS.items() if re.fullmatch(k, operator.kind)), operator.kind)
    wanted = stem.replace("_", "").lower() + "options"
    for union, suffix in ((schema.BuiltinOptions, ""), (schema.BuiltinOptions2, "2")):
        for name, number in vars(union).items():
            if name.lower() == wanted:
                setattr(table, f"builtinOptions{suffix}Type", number)
                setattr(table, f"builtinOptions{suffix}", _options(name, operator.options))
                return table
    assert not operator.options, f"{operator.kind} has no options"
    return table


def _options(name, given):
    options = getattr(schema, name + "T")()
    assert set(given) <= set(vars(options)), f"{name} has only {list(vars(options))}"
    enumerations = {
        "padding": schema.Padding,
        "fusedActivationFunction": schema.ActivationFunctionType,
        "mode": schema.MirrorPadMode,
    }
    for key, value in (_NEUTRAL | given).items():
        if isinstance(value, str) and getattr(options, key) is not None:
            value = getattr(enumerations.get(key, schema.TensorType), value)
        if hasattr(options, key):
            setattr(options, key, value)
    return options
