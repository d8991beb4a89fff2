"""ONNX files to damage: the standard's node tests, and the small models of our own tests."""

import inspect
import sys
from functools import partial
from pathlib import Path

import onnx

from samebits.formats.onnx.registry import READERS, attribute_names
from tests.formats.onnx import test_control_flow as onnx_control
from tests.formats.onnx import test_operators as onnx_operators
from tests.formats.onnx.node_suite import refused_list
from tests.fuzz.damage import FLOATS, WORDS, Editor, edit_elements, other_number, tables_with
from tests.fuzz.kind import VARIANTS, ModelKind
from tests.session import test_stages as stages
from tests.support.onnx_models import onnx_model
from tests.support.random_onnx import RandomOnnx

NODE_TESTS = Path(sys.prefix, "onnx-1.21/onnx/backend/test/data/node")
LARGEST = 8000  # bytes; more would cost time and add nothing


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


class Onnx(Editor):
    SHAPE, SIZES, TYPES = "dim", ("dim_value", "dims[]"), ("elem_type",)
    TELLING = ("i", "f", "s", "ints", "ints[]", "floats[]", "input[]")
    OPERATORS = sorted(READERS)
    parse = staticmethod(onnx.ModelProto.FromString)

    def write(self, tree):
        return tree.SerializeToString()

    def constant(self, tree, found, rng):
        if found["raw_data"]:
            fields = rng.choice(tables_with(found, "raw_data"))
            dtype = onnx.helper.tensor_dtype_to_np_dtype(fields["data_type"])
            fields["raw_data"] = edit_elements(fields["raw_data"], dtype, rng)

    def operator(self, tree, found, rng):
        if found["op_type"]:
            fields = rng.choice(tables_with(found, "op_type"))
            fields["domain"], _, fields["op_type"] = rng.choice(self.OPERATORS).rpartition(".")
            del fields["attribute"][: rng.choice([0, 99])]

    def attribute(self, tree, found, rng):
        """One that the operator has, but this node may not."""
        if found["op_type"]:
            node = rng.choice(tables_with(found, "op_type")).message
            readers = READERS.get(f"{node.domain}.{node.op_type}".lstrip("."), {}).values()
            kinds = {
                name: str(inspect.signature(reader).parameters[name].annotation).split()[0]
                for reader in readers
                for name in attribute_names(reader)
            }
            name, kind = rng.choice(list(kinds.items()) or [("axis", "int")])
            integers = [other_number(1, rng) for _ in range(rng.choice([1, 2, 2, 4]))]
            values = {"Shape": integers, "int": integers[0], "float": rng.choice(FLOATS)}
            value = values.get(kind, rng.choice(WORDS))
            node.attribute.append(onnx.helper.make_attribute(name, value))

    def opset(self, tree, found, rng):
        for entry in tree.opset_import[:1]:
            entry.version = rng.randrange(7, 26)

    def edits(self):
        return *super().edits(), self.attribute, self.opset


ONNX = ModelKind("onnx", 5, onnx_families, Onnx())
