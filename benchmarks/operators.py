"""Lone ONNX operators against ONNX Runtime, on one thread, as a Markdown table."""

from __future__ import annotations

import argparse
import functools
import statistics
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from onnx import helper, numpy_helper, shape_inference

from benchmarks.tables import Table
from samebits import Session
from samebits.runners.onnxruntime import OnnxRuntime
from samebits.tools.bench.timing import interleaved_medians
from samebits.tools.reports import duration

IMAGE, PHOTO, TOKENS, LOGITS = (1, 64, 56, 56), (1, 3, 224, 224), (4, 128, 384), (8, 32000)
AXES = [(IMAGE, 1), (IMAGE, 2), (TOKENS, 0), (TOKENS, 2), (LOGITS, 1), ((20000, 10), 1)]
rng = np.random.default_rng(0)


class Input(NamedTuple):
    """An operand that each run is given. Any other is a constant."""

    data: np.ndarray


class Case(NamedTuple):
    operator: str
    operands: tuple[Any, ...]
    outputs: int
    attributes: dict[str, Any]

    def __str__(self) -> str:
        def described(x: Any) -> str:
            data = np.asarray(x.data if isinstance(x, Input) else x)
            kind = "" if data.dtype == np.float32 else f"{data.dtype} "
            return kind + "×".join(map(str, data.shape)) if data.size > 8 else str(data.tolist())

        settings = (f"{key}={value}" for key, value in self.attributes.items())
        return ", ".join([*(described(x) for x in self.operands if x is not None), *settings])


def case(operator: str, *operands: Any, outputs: int = 1, **attributes: Any) -> Case:
    return Case(operator, operands, outputs, attributes)


def floats(*shape: int, low: float = -2, high: float = 2) -> Input:
    return Input(rng.uniform(low, high, shape).astype(np.float32))


def integers(stop: int, *shape: int, dtype: type = np.int64) -> Input:
    return Input(rng.integers(0, stop, shape).astype(dtype))


def weights(*shape: int) -> np.ndarray:
    return floats(*shape, low=0.01, high=0.1).data


def elementwise() -> Iterator[Case]:
    x, positive = floats(*IMAGE), floats(*IMAGE, low=0.1, high=0.9)
    mask = integers(2, *IMAGE, dtype=bool)
    names = "Relu Sigmoid Tanh Exp Erf Gelu Elu HardSwish Softplus Mish Round Sign Sin Tan Atan"
    yield from (case(name, x) for name in (*names.split(), "Sinh", "Asinh", "IsNaN"))
    yield from (case(name, positive) for name in ("Log", "Sqrt", "Reciprocal", "Asin"))
    yield from (case(name, positive, x) for name in ("Add", "Div", "Max", "Less", "Pow"))
    yield from (case("Pow", positive, np.float32(power)) for power in (2, 3, 0.5, 2.2))
    yield from (case("Mul", x, floats(*shape)) for shape in ((64, 1, 1), (56,), (56, 1)))
    yield case("Mod", x, positive, fmod=1)
    yield from (case(name, integers(1000, *IMAGE), np.int64(7)) for name in ("Div", "Mod"))
    yield case("Where", mask, x, positive)
    yield case("And", mask, mask)
    yield case("PRelu", x, weights(64, 1, 1))
    yield from (case("Cast", x, to=to) for to in (7, 9, 10))  # int64, bool and float16
    yield case("QuantizeLinear", x, np.float32(0.02), np.uint8(128))
    yield case("DequantizeLinear", integers(256, *IMAGE, dtype=np.uint8), np.float32(0.02))
    yield case("DynamicQuantizeLinear", x, outputs=3)


def along_axes() -> Iterator[Case]:
    for shape, axis in AXES:
        x, length = floats(*shape), shape[axis]
        yield from (case(name, x, [axis]) for name in ("ReduceSum", "ReduceMax", "ReduceLogSumExp"))
        yield from (case(name, x, axis=axis) for name in ("ArgMax", "Softmax", "LogSoftmax"))
        yield case("CumSum", x, axis)
        yield case("TopK", x, [min(length // 2, 5)], outputs=2, axis=axis)
        yield case("Gather", x, integers(length, length // 2), axis=axis)
        yield case("GatherElements", x, integers(length, *shape), axis=axis)
        yield case("ScatterElements", x, integers(length, *shape), x, axis=axis, reduction="add")
        yield case("Concat", x, floats(*shape), axis=axis)
        yield case("Split", x, outputs=2, axis=axis, num_outputs=2)
        yield case("Slice", x, [0], [length], [axis], [2])
    x = floats(*IMAGE)
    yield from (case("ReduceMean", x, axes) for axes in ([2, 3], [0, 1, 2, 3], [1, 3]))
    yield from (case(name, x, axis=1) for name in ("ArgMin", "Hardmax", "LpNormalization"))
    yield case("ArgMax", integers(256, 1, 128, 128, 21, dtype=np.uint8), axis=3)


def images() -> Iterator[Case]:
    x, photo, each = floats(*IMAGE), floats(*PHOTO), weights(64)
    yield case("BatchNormalization", x, each, each, each, each)
    yield case("InstanceNormalization", x, each, each)
    yield case("GroupNormalization", x, each, each, num_groups=8)
    yield case("LayerNormalization", floats(*TOKENS), weights(384), weights(384))
    yield case("LRN", x, size=5)
    yield from (case(name, x) for name in ("GlobalAveragePool", "GlobalMaxPool"))
    for name in ("MaxPool", "AveragePool", "LpPool"):
        yield case(name, x, kernel_shape=[2, 2], strides=[2, 2])
        yield case(name, x, kernel_shape=[3, 3], pads=[1] * 4)
    yield case("Conv", x, weights(64, 64, 3, 3), pads=[1] * 4)
    yield case("Conv", x, weights(64, 1, 7, 7), pads=[3] * 4, group=64)
    yield case("Conv", floats(1, 64, 4000), weights(64, 64, 3), dilations=[4])
    yield case("ConvTranspose", x, weights(64, 32, 4, 4), strides=[2, 2], pads=[1] * 4)
    for image in (x, photo):
        for mode in ("nearest", "linear", "cubic"):
            yield case("Resize", image, None, np.float32([1, 1, 2, 2]), mode=mode)
        grid = floats(1, *image.data.shape[2:], 2, low=-1, high=1)
        yield from (case("GridSample", image, grid, mode=mode) for mode in ("nearest", "linear"))
        for mode in ("constant", "reflect"):
            yield case("Pad", image, [0, 0, 1, 1] * 2, mode=mode)
        yield case("Transpose", image, perm=[0, 2, 3, 1])
        yield case("SpaceToDepth", image, blocksize=2)
    yield from (case("DepthToSpace", x, blocksize=2, mode=mode) for mode in ("DCR", "CRD"))
    boxes = Input(np.sort(floats(100, 2, 2, low=0, high=56).data, 1).reshape(100, 4))
    sizes = {"output_height": 7, "output_width": 7, "sampling_ratio": 2}
    yield case("RoiAlign", x, boxes, integers(1, 100), **sizes)
    yield case("Col2Im", floats(1, 144, 54 * 54), [56, 56], [3, 3])


def others() -> Iterator[Case]:
    x = floats(*TOKENS)
    yield from (
        case("Transpose", floats(4, 128, 6, 64), perm=p) for p in ([0, 2, 1, 3], [0, 2, 3, 1])
    )
    yield case("Tile", x, [1, 1, 2])
    yield case("Expand", floats(4, 128, 1), list(TOKENS))
    yield case("Trilu", floats(512, 512))
    yield case("OneHot", integers(200, 1000), 200, np.float32([0, 1]))
    yield case("GatherND", x, integers(4, 500, 2))
    yield case("ScatterND", x, Input(np.argwhere(np.ones((4, 32)))), floats(128, 384))
    yield case("NonZero", integers(2, *IMAGE, dtype=bool))
    yield case("TopK", floats(1, 25000), [300], outputs=2)
    yield from (case("MatMul", floats(rows, 384), weights(384, 1536)) for rows in (1, 128))
    yield case("MatMul", floats(12, 128, 64), floats(12, 64, 128))
    yield case("Einsum", floats(12, 128, 64), floats(12, 128, 64), equation="bik,bjk->bij")
    for name, gates in (("LSTM", 4), ("GRU", 3)):
        matrices = weights(1, gates * 128, 64), weights(1, gates * 128, 128)
        yield case(name, floats(100, 1, 64), *matrices, hidden_size=128)
    yield case("DFT", floats(100, 512, 1))


def model_of(each: Case) -> tuple[bytes, dict[str, np.ndarray]]:
    """The model, and its inputs."""
    operands = {f"x{n}": x for n, x in enumerate(each.operands)}
    inputs = {name: x.data for name, x in operands.items() if isinstance(x, Input)}
    constants = {name: x for name, x in operands.items() if name not in inputs and x is not None}
    names = ["" if x is None else name for name, x in operands.items()]
    outputs = [f"y{n}" for n in range(each.outputs)]
    graph = helper.make_graph(
        [helper.make_node(each.operator, names, outputs, **each.attributes)],
        each.operator,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in inputs.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    return shape_inference.infer_shapes(model).SerializeToString(), inputs


def cases() -> list[Case]:
    return [*elementwise(), *along_axes(), *images(), *others()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", nargs="*", help="such as CumSum. By default, all of them")
    parser.add_argument("--seconds", type=float, default=0.2, help="for each case")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    everything = cases()
    if unknown := set(arguments.operators) - {each.operator for each in everything}:
        parser.error(f"there is no case for {', '.join(sorted(unknown))}")

    table = Table("Operator", "Operands", ">samebits", ">ONNX Runtime", ">Ratio")
    ratios = []
    for each in everything:
        if each.operator in (arguments.operators or [each.operator]):
            model, inputs = model_of(each)
            runtimes = Session(model, threads=1), OnnxRuntime(model)
            calls = [functools.partial(runtime.run, inputs) for runtime in runtimes]
            ours, theirs = interleaved_medians(calls, arguments.seconds)
            ratios.append(theirs / ours)
            table.row(each.operator, each, duration(ours), duration(theirs), f"{ratios[-1]:.2f}×")
    table.summary("Geometric mean", f"{statistics.geometric_mean(ratios):.2f}×")
    table.summary("Lowest", f"{min(ratios):.2f}×")


if __name__ == "__main__":
    main()
