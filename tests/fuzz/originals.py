"""The sound files that the fuzzer damages: the small models of the other tests.

They come in families, such as one operator's, so that each family gets an equal share of cases.
Each is made when it is first drawn.
"""

import contextlib
import functools
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from samebits import SamebitsError
from samebits.formats.tflite.writer import write_tflite
from samebits.formats.tosa import flatbuffer
from samebits.formats.tosa.export import export_module
from samebits.ir import DType, Graph, TensorType, Value
from samebits.loader import Source
from tests.formats.onnx import test_control_flow as onnx_control
from tests.formats.onnx import test_operators as onnx_operators
from tests.formats.onnx.node_suite import refused_list
from tests.formats.tflite import test_control as tflite_control
from tests.formats.tflite import test_detection as tflite_detection
from tests.formats.tflite import test_operators as tflite_operators
from tests.formats.tflite import test_recurrent as tflite_recurrent
from tests.formats.tosa import test_round_trip as tosa_chains
from tests.layers import test_tflite_kernels as quantized_kernels
from tests.session import test_stages as stages
from tests.support.onnx_models import onnx_model
from tests.support.random_onnx import RandomOnnx
from tests.support.tflite_models import op, tensor, tflite_model

NODE_TESTS = Path(sys.prefix, "onnx-1.21/onnx/backend/test/data/node")
LARGEST = 8000  # bytes; more would cost time and add nothing
VARIANTS = 12  # of each family that is made at random


def node_test(folder, frozen):
    """With `frozen`, all operands but the first are initialisers, as in most real models."""
    model = onnx.load(folder / "model.onnx")
    for at, declared in enumerate(model.graph.input):
        if at and frozen:
            model.graph.initializer.append(
                onnx.load_tensor(folder / f"test_data_set_0/input_{at}.pb")
            )
            model.graph.initializer[-1].name = declared.name
    return model.SerializeToString()


def with_function():
    model = onnx.ModelProto.FromString(
        onnx_model("(float[2,3] x) => (float[2,3] y) { y = com.microsoft.Twice<slope=0.5>(x) }")
    )
    function = """<domain: "com.microsoft", opset_import: ["": 19]> Twice <slope> (a) => (c) {
        b = LeakyRelu<alpha: float = @slope>(a)  c = Add(b, b) }"""
    model.functions.append(onnx.parser.parse_function(function))
    return model.SerializeToString()


def random_onnx(seed):
    return RandomOnnx(seed, quantized=seed % 2, steps=2).content


def onnx_families():
    refused = {line.partition(":")[0] for line in refused_list("1.21").read_text().splitlines()}
    for folder in sorted(NODE_TESTS.glob("test_*")):
        if folder.name not in refused and "_expanded" not in folder.name:
            if sum(path.stat().st_size for path in folder.rglob("input_*")) <= LARGEST:
                operator = onnx.load(folder / "model.onnx").graph.node[-1].op_type
                yield from ((operator, partial(node_test, folder, x)) for x in (False, True))
    for case in onnx_operators.CASES:
        yield f"{case.name.partition('-')[0]} of ours", partial(bytes, case.model)
    for name in ("NESTED", "UNTIL", "SCAN", "GROWING", "LISTS"):
        yield name, partial(onnx_model, getattr(onnx_control, name), **onnx_control.CONSTANTS)
    yield "function", with_function
    yield "stages", partial(stages.model_of, f"{stages.PICKED} y = ScatterND(x, rows, picked)")
    for seed in range(20 * VARIANTS):
        yield f"random {seed // VARIANTS}", partial(random_onnx, seed)


def with_variable():
    total = tensor("float32", [4])
    return tflite_model(
        op("CALL_ONCE", [], [], initSubgraphIndex=1),
        *tflite_control.accumulate("total", tensor("float32", [4])),
        *tflite_control.reading("total", total),
        outputs=[total],
        subgraphs=[tflite_control.initializer(total=[1.0, 2.0, 3.0, 4.0])],
    )


def quantized_kernel(make, dtype):
    """Those that try every value are cut down to a few."""
    operator = make(quantized_kernels.Maker(dtype, trial=1))[0]
    for x in (*operator.inputs, *operator.outputs):
        if x and x.data is None:
            x.shape = tuple(6 if size in (256, 65536) else size for size in x.shape)
    return tflite_model(operator)


def as_tflite(make):
    source = Source(make())
    return write_tflite(source.legalized(source.model.read())).content


def tflite_families():
    for name, case in (tflite_operators.CASES | tflite_recurrent.CASES).items():
        yield name.partition("-")[0], partial(tflite_model, *case.operators, **case.structure)
    for name, (make, _, dtypes) in quantized_kernels.CASES.items():
        for dtype in dtypes.split():
            yield f"quantised {name}", partial(quantized_kernel, make, dtype)
    for form in ("float32", "uint8"):
        yield "detection", partial(tflite_detection.detector, form)
    yield "tensor list", partial(tflite_control.tensor_list_model, 3)
    yield "branch", partial(tflite_control.branching, tensor("bool", [1]), "RELU", "NEG")
    yield "variable", with_variable
    yield "stages", stages.tflite_range_and_if
    for name in ("NESTED", "UNTIL", "SCAN"):
        yield name, partial(as_tflite, families("onnx")[name][0])
    for seed in range(6 * VARIANTS):
        yield f"random {seed // VARIANTS}", partial(as_tflite, partial(random_onnx, seed))


def as_tosa(make):
    source = Source(make())
    return flatbuffer.encode(export_module(source.to_tosa(source.model.read())))


def tosa_chain(seed):
    rng, dtypes = np.random.default_rng(seed), ["int8", "int16", "int32", "float32", "float16"]
    x = y = Value(TensorType(DType(dtypes[seed % len(dtypes)]), (1, 4, 4, 2)))
    module = None
    while module is None or (len(module.main.operators) < 3 and rng.random() < 0.9):
        with contextlib.suppress(SamebitsError):  # the operator drawn does not suit `y`
            following = tosa_chains.grow(rng, y, dtypes)
            module, y = export_module(Graph({"x": x}, {"y": following})), following
    return flatbuffer.encode(module)


def tosa_families():
    for seed in range(30 * VARIANTS):
        yield f"chain {seed // VARIANTS}", partial(tosa_chain, seed)
    for name in ("UNTIL", "SCAN"):
        yield name, partial(as_tosa, families("onnx")[name][0])
    for name in ("variable", "branch", "quantised CONV_2D", "quantised AVERAGE_POOL_2D"):
        yield name, partial(as_tosa, families("tflite")[name][0])


FORMATS = {"onnx": onnx_families, "tflite": tflite_families, "tosa": tosa_families}


@functools.cache
def families(kind):
    found = defaultdict(list)
    for name, make in FORMATS[kind]():
        found[name].append(functools.cache(make))
    return dict(found)


def original(kind, rng):
    """The name of a family, and the bytes of one of its models."""
    name = rng.choice(list(families(kind)))
    return name, rng.choice(families(kind)[name])()
