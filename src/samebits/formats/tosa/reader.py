"""From a TOSA module to a graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from samebits import tosa
from samebits.content import Content
from samebits.errors import require, support
from samebits.formats.model import Model, name_of, repeated
from samebits.formats.ops import checks
from samebits.formats.refusals import Refusals
from samebits.formats.tosa import flatbuffer
from samebits.formats.tosa.module import SHAPE, Module, TosaBlock, TosaOperator, TosaTensor
from samebits.formats.tosa.specification import SIGNATURES
from samebits.formats.tosa.validator import samplings, validate
from samebits.ir import DType, Graph, Label, Op, Shape, State, TensorInfo, Value
from samebits.tosa.elementwise import unsigned
from samebits.tosa.reduction import Reduction

_FUNCTIONS = {op.name: op for op in vars(tosa).values() if isinstance(op, tosa.Function)}


class TosaModel(Model):
    format = "tosa"
    default_numerics = "tosa"  # the file fixes its arithmetic, so no profile has an effect

    def __init__(self, module: Module, content: Content = b"", path: Path | None = None):
        super().__init__(content, path)
        self.module, self.requirements = module, validate(module)
        self.inputs, self.outputs = (
            [TensorInfo.of(tensor.name, tensor.declared_type) for tensor in dict.fromkeys(side)]
            for side in (module.main.inputs, module.main.outputs)
        )
        self.repeated_outputs = repeated(y.name for y in module.main.outputs)

    @staticmethod
    def parse(content: Content, path: Path | None = None) -> TosaModel:
        return TosaModel(flatbuffer.decode(content, name_of(path)), content, path)

    def operator_names(self) -> list[str]:
        return [operator.name for operator, _ in self.module.main.walk()]

    def build(self, inputs: Mapping[str, Value]) -> Graph:
        main, variables = self.module.main, self.module.variables
        found = [Value(variable.type) for variable in variables]
        # An array's type cannot tell int4 from int8, nor int48 from int64.
        inputs = {x.name: Value(x.declared_type, data=inputs[x.name].data) for x in main.inputs}
        for name, value in inputs.items():
            value.set_label(Label(name))
        arguments = [tosa.cast(inputs[x.name], x.type.dtype) for x in main.inputs]
        results = _read_block(main, variables, [*arguments, *found])
        updates = results[len(main.outputs) :]
        states = map(
            State, (x.name for x in variables), (x.initial for x in variables), found, updates
        )
        outputs = {
            y.name: tosa.cast(x, y.declared_type.dtype) for y, x in zip(main.outputs, results)
        }
        for name, value in outputs.items():
            value.set_label(Label(name))
        computed = {name: value for name, value in inputs.items() if value.data is None}
        return Graph(computed, outputs, tuple(states))


def _read_block(
    block: TosaBlock, variables: Sequence[TosaTensor], arguments: Sequence[Value]
) -> list[Value]:
    """The block's outputs and then the variables, given its inputs and then the variables."""
    parameters = [*block.inputs, *variables]
    expected, found = ([str(x.type) for x in xs] for xs in (parameters, arguments))
    require(expected == found, f"the region {block.name!r} takes {expected}, and is given {found}")
    values, refusals = dict(zip(parameters, arguments)), Refusals()

    def value_of(tensor: TosaTensor) -> Value:
        require(tensor in values, f"nothing computes {tensor.name!r}")
        return values[tensor]

    for operator in (op for op in block.operators if op.name not in ("CONST_SHAPE", "VARIABLE")):
        inner = (op for region in operator.regions for op, _ in region.walk())
        shared = variables if any(op.name.startswith("VARIABLE") for op in inner) else []
        targets = [*operator.outputs, *shared]
        with refusals.reading(operator.name, operator.location):
            operands = [value_of(x) for x in (*operator.inputs, *shared) if x.dtype != SHAPE]
            results = _apply(operator, operands, shared)
            require(len(results) == len(targets), f"it gives {len(results) - len(shared)} outputs")
            for tensor, result in zip(targets, results):
                is_free = tensor not in values or tensor in variables
                require(is_free, f"{tensor.name!r} is set twice")
                as_declared = result.type == tensor.type
                require(as_declared, f"it gives {result.type}, not the declared {tensor}")
                if not tensor.is_unsigned:  # the result has its bits, but not its values
                    result.set_label(Label(tensor.name))
            values.update(zip(targets, results))
        refusals.check()
    return [value_of(tensor) for tensor in (*block.outputs, *variables)]


def _region(block: TosaBlock, variables: Sequence[TosaTensor], operands: Sequence[Value]) -> Graph:
    parameters = [Value(operand.type) for operand in operands]
    return Graph.of(parameters, _read_block(block, variables, parameters))


def _apply(
    operator: TosaOperator, operands: list[Value], shared: Sequence[TosaTensor]
) -> Sequence[Value]:
    """`shared` are the variables that the regions take and return after their own tensors."""
    match operator.name:
        case "CONST":
            return [Value(y.type, data=y.data) for y in operator.outputs]
        case "IDENTITY" | "VARIABLE_READ" | "VARIABLE_WRITE":
            return operands
        case "COND_IF":
            require(operator.inputs, "it must have a condition")
            branches = (_region(block, shared, operands[1:]) for block in operator.regions)
            return tosa.CondIf(*branches).apply(*operands)
        case "WHILE_LOOP":
            test, body = (_region(block, shared, operands) for block in operator.regions)
            count = len(operator.regions[0].outputs)
            unchanged = test.results[count:] == test.parameters[len(operator.inputs) :]
            support(unchanged, "a condition that writes a variable")
            test = Graph.of(test.parameters, test.results[:count])
            return tosa.WhileLoop(test, body).apply(*operands)
        case "RFFT2D":
            return tosa.real_fft(*operands)
        case "RESCALE":
            return [_rescale(operator, *operands[:3])]
        case "PAD":
            x, fill = operands
            pad = tosa.Pad(_pairs(operator.inputs[1].integers))
            return pad.apply(x, tosa.reshape(fill, (1,) * x.rank))
        case "GATHER" | "SCATTER" if operands[0].rank == 3:
            operands[1] = checks.indices(operands[1], operands[0].shape[1])
        case "INTDIV":
            operands[1] = checks.divisor(operands[1])
    attributes = sum(x.constant and x.dtype != SHAPE for x in SIGNATURES[operator.name].inputs)
    return _op(operator).apply(*operands[: len(operands) - attributes])


def _pairs(numbers: Shape) -> tuple[tuple[int, int], ...]:
    require(len(numbers) % 2 == 0, "the padding must come in pairs")
    return tuple(zip(numbers[::2], numbers[1::2]))


def _window(given: Mapping[str, Any]) -> tosa.Window:
    return tosa.Window(given["stride"], given.get("dilation", (1, 1)), _pairs(given["pad"]))


def _op(operator: TosaOperator) -> Op:
    """The operator, with its constant operands as attributes."""
    name, given, (y, *_) = operator.name, operator.attributes, operator.outputs
    operands = zip(SIGNATURES[name].inputs, operator.inputs)
    fixed = [tensor for operand, tensor in operands if operand.constant]
    sizes = [tensor.integers for tensor in fixed if tensor.dtype == SHAPE]
    numbers = [tensor.integers[0] for tensor in fixed if tensor.size == 1]
    ignore_nan = given.get("nan_mode") == "IGNORE"
    match name:
        case "ARGMAX":
            return tosa.ArgMax(given["axis"], ignore_nan)
        case "AVG_POOL2D":
            return tosa.AvgPool(given["kernel"], _window(given), *numbers)
        case "MAX_POOL2D":
            return tosa.MaxPool(given["kernel"], _window(given), ignore_nan)
        case "CONV2D" | "CONV3D":
            return tosa.Conv(_window(given), *numbers)
        case "DEPTHWISE_CONV2D":
            return tosa.DepthwiseConv(_window(given), *numbers)
        case "TRANSPOSE_CONV2D":
            return tosa.TransposeConv(given["stride"], _pairs(given["out_pad"]), *numbers)
        case "MATMUL":
            widens = y.dtype == "float32" != operator.inputs[0].dtype
            return tosa.MatMul(numbers[0], numbers[1], widens)
        case "FFT2D":
            return tosa.Fft(given["inverse"])
        case "CLAMP":
            return tosa.Clamp(given["min_val"], given["max_val"], ignore_nan)
        case "ARITHMETIC_RIGHT_SHIFT":
            return tosa.ArithmeticRightShift(given["round"])
        case "MAXIMUM":
            return tosa.Maximum(ignore_nan)
        case "MINIMUM":
            return tosa.Minimum(ignore_nan)
        case "MUL":
            return tosa.Mul(*numbers)
        case "NEGATE":
            return tosa.Negate(*numbers)
        case "TABLE":
            return tosa.Table(np.asarray(fixed[0].data))
        case "SELECT":
            return tosa.select
        case "CONCAT":
            return tosa.Concat(given["axis"])
        case "RESHAPE":  # MLIR allows one size of -1
            shape = [size if n == -1 else n for n, size in zip(sizes[0], y.shape)]
            return tosa.Reshape((*shape, *sizes[0][len(shape) :]))
        case "REVERSE":
            return tosa.Reverse(given["axis"])
        case "SLICE":
            return tosa.Slice(*sizes)
        case "TILE":
            return tosa.Tile(*sizes)
        case "TRANSPOSE":
            return tosa.Transpose(given["perms"])
        case "GATHER":
            return tosa.Gather()
        case "SCATTER":
            return tosa.Scatter()
        case "RESIZE":
            rows, columns = samplings(operator)
            return tosa.Resize(rows, columns, given["mode"] == "BILINEAR")
        case "CAST":
            return tosa.Cast(DType(y.dtype))
    if name.startswith("REDUCE_"):
        return tosa.Reduce(cast(Reduction, name.removeprefix("REDUCE_")), given["axis"], ignore_nan)
    return _FUNCTIONS[name]


def _rescale(operator: TosaOperator, x: Value, multiplier: Value, shift: Value) -> Value:
    """An unsigned input or output becomes a cast that keeps the bits."""
    given, stored = operator.attributes, DType(operator.outputs[0].dtype)
    source = unsigned(x.dtype) if given["input_unsigned"] else x.dtype
    target = unsigned(stored) if given["output_unsigned"] else stored
    input_zp, output_zp = (
        int(np.asarray(tensor.data).astype(dtype.numpy).item())
        for tensor, dtype in zip(operator.inputs[3:], (source, target))
    )
    op = tosa.Rescale(target, input_zp, output_zp, given["rounding_mode"] == "DOUBLE_ROUND")
    by_last_axis = (*[1] * (x.rank - 1), -1) if x.rank else ()
    factors = (tosa.reshape(part, by_last_axis) for part in (multiplier, shift))
    return tosa.cast(op(tosa.cast(x, source), *factors), stored)
