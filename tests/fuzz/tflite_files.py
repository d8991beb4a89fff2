"""TFLite files to damage: the small models of the tests, and conversions of ONNX ones."""

from functools import partial

import numpy as np

from samebits.formats.tflite.schema import DTYPES, schema
from samebits.formats.tflite.writer import write_tflite
from samebits.loader import Source
from tests.formats.tflite import test_control as tflite_control
from tests.formats.tflite import test_detection as tflite_detection
from tests.formats.tflite import test_operators as tflite_operators
from tests.formats.tflite import test_recurrent as tflite_recurrent
from tests.fuzz.damage import Editor, edit_elements, edit_place, tables_with
from tests.fuzz.kind import VARIANTS, ModelKind
from tests.fuzz.onnx_files import ONNX, random_onnx
from tests.layers import test_tflite_kernels as quantized_kernels
from tests.session import test_stages as stages
from tests.support.tflite_models import op, pack, tensor, tflite_model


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
        yield name, partial(as_tflite, ONNX.families[name][0])
    for seed in range(6 * VARIANTS):
        yield f"random {seed // VARIANTS}", partial(as_tflite, partial(random_onnx, seed))


class Tflite(Editor):
    SHAPE, SIZES, TYPES = "shape", ("shape[]",), ("type",)
    TELLING = ("scale[]", "zeroPoint[]", "inputs", "inputs[]", "shape[]")

    def parse(self, content):
        return schema.ModelT.InitFromPackedBuf(content, 0)

    def write(self, tree):
        for buffer in tree.buffers:  # an array is written at once, and bytes one by one
            buffer.data = buffer.data and np.frombuffer(buffer.data, np.uint8)
        return pack(tree)

    def constant(self, tree, found, rng):
        buffers = dict(enumerate(tree.buffers or ()))
        tensors = tables_with(found, "buffer")
        if filled := [x for x in tensors if getattr(buffers.get(x["buffer"]), "data", None)]:
            tensor = rng.choice(filled)
            buffer = buffers[tensor["buffer"]]
            buffer.data = edit_elements(buffer.data, DTYPES[tensor["type"]].numpy, rng)

    def operator(self, tree, found, rng):
        if found["builtinCode"]:
            code = rng.choice(tables_with(found, "builtinCode"))
            code["builtinCode"], code["deprecatedBuiltinCode"] = rng.randrange(162), 0

    def option(self, tree, found, rng):
        options = [vars(holder[key]) for holder, key in found["builtinOptions"]]
        if peers := [(x, key) for x in options for key in x if x[key] is not None]:
            edit_place(*rng.choice(peers), peers, rng)

    def edits(self):
        return *super().edits(), self.option


TFLITE = ModelKind("tflite", 3, tflite_families, Tflite())
