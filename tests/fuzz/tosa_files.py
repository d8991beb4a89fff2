"""TOSA files to damage: random chains of operators, and exports of other formats' models."""

import contextlib
import math
from collections import defaultdict
from functools import partial

import numpy as np

from samebits import SamebitsError
from samebits.formats.mlir.writer import write_mlir
from samebits.formats.tosa import flatbuffer, tables
from samebits.formats.tosa.export import export_module
from samebits.formats.tosa.specification import ENUMERATIONS, SIGNATURES
from samebits.ir import DType, Graph, TensorType, Value
from samebits.loader import Source
from tests.formats.mlir import test_reader as printed
from tests.formats.tosa import test_round_trip as tosa_chains
from tests.fuzz.damage import Editor, edit_elements, other_number, tables_with
from tests.fuzz.kind import VARIANTS, ModelKind
from tests.fuzz.mlir_text import MlirText
from tests.fuzz.onnx_files import ONNX
from tests.fuzz.tflite_files import TFLITE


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
        yield name, partial(as_tosa, ONNX.families[name][0])
    for name in ("variable", "branch", "quantised CONV_2D", "quantised AVERAGE_POOL_2D"):
        yield name, partial(as_tosa, TFLITE.families[name][0])


class Tosa(Editor):
    SHAPE, SIZES, TYPES = "shape", ("shape[]",), ("type",)

    def parse(self, content):
        return tables.decode(content, flatbuffer._FILE)

    def write(self, tree):
        return tables.encode(tree, flatbuffer._FILE, flatbuffer.IDENTIFIER)

    def telling(self, found):
        names = [name for holder, key in found["attribute"] for name in holder[key]]
        return ["inputs[]", *names, *(f"{name}[]" for name in names)]

    def constant(self, tree, found, rng):
        if filled := [fields for fields in tables_with(found, "data") if fields["data"]]:
            fields = rng.choice(filled)
            count = math.prod(fields.get("shape") or [fields.get("rank", 1)])
            dtype = np.dtype(f"i{len(fields['data']) // max(count, 1)}")
            fields["data"] = edit_elements(fields["data"], dtype, rng)

    def operator(self, tree, found, rng):
        if found["op"]:
            fields = rng.choice(tables_with(found, "op"))
            fields["op"] = fields["attribute_type"] = other_number(fields["op"], rng) % 76


TOSA = ModelKind("tosa", 2, tosa_families, Tosa())


def as_text(make):
    return write_mlir(Source(make()).model.module).encode()


def text_families():
    for name, variants in TOSA.families.items():
        yield from ((name, partial(as_text, make)) for make in variants)
    for copy in range(4):  # LLVM prints these in forms that samebits does not write
        yield f"control flow {copy}", printed.CONTROL_FLOW.encode
        yield f"quantised {copy}", printed.QUANTIZED.encode


def synonyms():
    """Operators with the same attributes, and the members of each enumeration."""
    operators = defaultdict(list)
    for name, signature in SIGNATURES.items():
        operators[tuple(signature.attributes)].append(f"tosa.{name.lower()}")
    return [*operators.values(), *map(list, ENUMERATIONS.values())]


TOSA_TEXT = ModelKind("mlir", 1, text_families, MlirText(synonyms()))
