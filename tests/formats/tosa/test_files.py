"""TOSA files as users meet them: converted, run, inspected, invalid and damaged."""

import flatbuffers
import numpy as np
import pytest

import samebits
from samebits import tosa
from samebits.errors import InvalidModelError, SamebitsError, UnsupportedError
from samebits.formats import parse
from samebits.formats.tosa import flatbuffer, tables
from samebits.formats.tosa.export import export_module
from samebits.formats.tosa.module import Module, TosaBlock, TosaOperator, TosaTensor, pack, unpack
from samebits.formats.tosa.reader import TosaModel
from samebits.inputs.files import random_inputs
from samebits.ir import DType, constant, interpret, sources
from samebits.layers.scaling import rescale
from samebits.runners import tosa_tools
from tests.formats.tosa.graphs import graph_of, noise, read_back
from tests.formats.tosa.tools import assert_mlir_validates, needs_tosa_tools
from tests.support import corpus
from tests.support.checks import assert_same_bits
from tests.support.command import samebits as command


def convolution():
    """A module with CONV2D and RESCALE, and those two operators."""

    def layer(x):
        total = tosa.Conv(input_zp=3)(
            x, constant(noise("i1", 2, 2, 2, 3)), constant(noise("i4", 2, reach=9))
        )
        return rescale(total, (1 << 30, 38), DType.INT8, double_round=True)

    with sources("layer"):
        module = export_module(graph_of(layer, [noise("i1", 1, 4, 4, 3)]))
    conv, scaling = (op for op in module.main.operators if op.inputs)
    return module, conv, scaling


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            lambda conv, _: conv.attributes.update(stride=(0, 1)),
            InvalidModelError,
            "CONV2D.*strides",
        ),
        (
            lambda conv, _: conv.attributes.update(pad=(1, 0, 0, 0)),
            InvalidModelError,
            "not the declared",
        ),
        (
            lambda conv, _: conv.attributes.update(acc_type="int48"),
            InvalidModelError,
            "acc_type int48",
        ),
        (lambda conv, _: conv.inputs.pop(), InvalidModelError, "must have 5 inputs, not 4"),
        (lambda _, op: op.inputs.__setitem__(0, op.outputs[0]), InvalidModelError, "cycle"),
        (
            lambda _, op: op.attributes.update(output_unsigned=True),
            InvalidModelError,
            "RESCALE.*unsigned",
        ),
        (
            lambda _, op: op.attributes.update(rounding_mode="INEXACT_ROUND"),
            UnsupportedError,
            "EXT-INEXACTROUND",
        ),
        (lambda conv, _: setattr(conv.inputs[3], "data", None), InvalidModelError, "CONST.*values"),
    ],
)
def test_a_broken_rule_is_named_with_its_operator(change, error, message):
    module, conv, scaling = convolution()
    change(conv, scaling)
    with pytest.raises(error, match=message):
        read_back(module)


def test_everything_unsupported_is_named_at_once():
    x, y, z = (TosaTensor(name, "float8e4m3", (2,)) for name in "xyz")
    shift, n, product = (
        TosaTensor("shift", "int8", (1,)),
        TosaTensor("n", "int32", (1,)),
        TosaTensor("p", "int32", (1,)),
    )
    custom = TosaOperator("CUSTOM", [y], [z], {"operator_name": "mystery", "domain_name": ""})
    operators = [
        TosaOperator("IDENTITY", [x], [y]),
        custom,
        TosaOperator("MUL", [n, n, shift], [product]),
    ]
    with pytest.raises(UnsupportedError, match=r"(?s)EXT-FP8E4M3.*mystery.*EXT-DYNAMIC"):
        read_back(Module(TosaBlock("main", [x, n, shift], [z, product], operators)))


def test_requirements_follow_the_operators():
    assert str(TosaModel(convolution()[0]).requirements) == "PRO-INT, EXT-DOUBLEROUND; level 8K"
    module = export_module(graph_of(tosa.exp, [noise("f2", *[1] * 7)]))
    assert str(TosaModel(module).requirements) == "PRO-FP; level none"


@pytest.mark.parametrize(
    ("version", "loads"),
    [
        ((1, 0, 2, True), True),
        ((1, 1, 0, True), True),
        ((1, 1, 0, False), False),
        ((0, 80, 0, False), False),
    ],
)
def test_versions(version, loads, monkeypatch):
    monkeypatch.setattr(flatbuffer, "VERSION", dict(zip(flatbuffer.VERSION, version)))
    content = flatbuffer.encode(convolution()[0])
    if loads:
        assert [x.name for x in parse(content).inputs] == ["x0"]
    else:
        with pytest.raises(UnsupportedError, match=f"is TOSA {version[0]}.{version[1]}"):
            parse(content)


def test_a_damaged_file_raises_only_our_errors():
    content, rng, refused = flatbuffer.encode(convolution()[0]), np.random.default_rng(0), 0
    for at in rng.integers(8, len(content), 400):
        for damaged in (
            content[:at],
            content[:at] + bytes([rng.integers(256)]) + content[at + 1 :],
        ):
            try:
                parse(damaged).read()
            except SamebitsError:
                refused += 1
    assert refused > 500


def nested(depth, shared):
    """Branches within branches. With `shared`, both branches of each are one region."""
    flag, inner = TosaTensor("flag", "bool", ()), []
    for level in range(depth):
        then = TosaBlock(f"then{level}", [flag], [], inner)
        otherwise = then if shared else TosaBlock(f"else{level}", [flag], [], [])
        inner = [
            TosaOperator("COND_IF", [flag, flag], [], {"then_graph": then, "else_graph": otherwise})
        ]
    return Module(TosaBlock("main", [flag], [flag], inner))


def test_regions_cannot_multiply_the_work_or_exhaust_the_stack():
    assert list(read_back(nested(flatbuffer.MAX_NESTING, shared=False)).outputs) == ["flag"]
    with pytest.raises(UnsupportedError, match="nested more than"):
        read_back(nested(200, shared=False))
    with pytest.raises(UnsupportedError, match="used twice"):
        read_back(nested(3, shared=True))


def test_vectors_that_overlap_cannot_multiply_the_work():
    builder, layout = flatbuffers.Builder(), tables.STRING
    offset = builder.CreateString("")
    for _ in range(5):
        builder.StartVector(4, 100, 4)
        for _ in range(100):
            builder.PrependUOffsetTRelative(offset)
        offset, layout = builder.EndVector(), tables.Vector(layout)
    builder.Finish(offset)
    with pytest.raises(ValueError, match="overlap"):
        tables.decode(bytes(builder.Output()), layout)


def test_a_shape_as_an_output_is_refused():
    sizes = TosaTensor("sizes", "shape", (1,), np.array([3]))
    with pytest.raises(UnsupportedError, match="a shape as an input or output"):
        read_back(
            Module(TosaBlock("main", [], [sizes], [TosaOperator("CONST_SHAPE", [], [sizes])]))
        )


def test_operators_may_come_in_any_order():
    module, x = convolution()[0], noise("i1", 1, 4, 4, 3)
    expected = interpret(read_back(module), [x])
    module.main.operators.reverse()
    assert_same_bits(interpret(read_back(module), [x]), expected)


@pytest.mark.parametrize(
    ("dtype", "values", "packed"),
    [("int4", [-8, 7, -1], "780f"), ("int48", [-2, 2**40], "feffffffffff000000000001")],
)
def test_packing(dtype, values, packed):
    assert pack(np.array(values, DType(dtype).numpy), dtype).tobytes().hex() == packed
    assert (
        unpack(np.frombuffer(bytes.fromhex(packed), np.uint8), dtype, (len(values),)).tolist()
        == values
    )


def test_a_region_may_use_a_variable():
    flag, x, y = (
        TosaTensor("flag", "bool", ()),
        TosaTensor("x", "int8", (1,)),
        TosaTensor("y", "int8", (1,)),
    )
    variable, argument = (
        TosaTensor("v", "int8", (1,), np.array([5], "i1")),
        TosaTensor("a", "int8", (1,)),
    )
    store = TosaBlock(
        "store", [argument], [], [TosaOperator("VARIABLE_WRITE", [argument], [variable])]
    )
    regions = {"then_graph": store, "else_graph": TosaBlock("skip", [argument], [], [])}
    operators = [
        TosaOperator("COND_IF", [flag, x], [], regions),
        TosaOperator("VARIABLE_READ", [variable], [y]),
    ]
    session = samebits.Session(
        flatbuffer.encode(Module(TosaBlock("main", [flag, x], [y], operators), [variable]))
    )
    runs = [(False, 1), (True, 2), (False, 3)]
    assert [
        session.run({"flag": np.array(f), "x": np.array([n], "i1")})["y"].item() for f, n in runs
    ] == [5, 2, 2]


@pytest.mark.parametrize("has_tools", [pytest.param(True, marks=needs_tosa_tools), False])
def test_a_converted_model_runs_with_the_same_names_and_bytes(has_tools, tmp_path, monkeypatch):
    monkeypatch.setattr(tosa_tools, "is_installed", lambda: has_tools)
    source, path = corpus.model("kws_int8"), tmp_path / "kws.tosa"
    report = command("convert", source, "-o", path, "--json").json
    (comparison,) = report["verification"]["comparisons"]
    assert (comparison["runner"], comparison["error"]) == (
        "tosa-ref" if has_tools else "reference",
        0,
    )
    before, after = (samebits.Session(model, backend="reference") for model in (source, path))
    inputs = random_inputs(before.inputs)
    assert list(after.run(inputs)) == list(before.run(inputs))
    assert_same_bits(list(after.run(inputs).values()), list(before.run(inputs).values()))
    needs = {"profiles": ["PRO-INT"], "extensions": ["EXT-DOUBLEROUND"], "level": "8K"}
    assert [command("inspect", model, "--json").json["tosa"] for model in (source, path)] == [
        needs
    ] * 2


@needs_tosa_tools
def test_a_quantised_onnx_model_becomes_pure_integer_tosa(tmp_path):
    path = tmp_path / "kws.tosa"
    samebits.convert(corpus.model("micro_kws_qdq_int8"), path, numerics="tosa", io_type="int8")
    needs = parse(path.read_bytes()).requirements
    assert str(needs) == "PRO-INT; level 8K"
    assert_mlir_validates(path, needs)


@pytest.mark.parametrize(
    ("name", "suffix"), [("kws_int8", "mlir"), ("mnist_dynamic_uint8", "tosa")]
)
def test_verification_catches_a_wrong_export(name, suffix, tmp_path, monkeypatch):
    def with_wrong_weights(graph):
        module = export_module(graph)
        weights = next(op for op in module.main.operators if op.name == "CONV2D").inputs[1]
        weights.data = np.flip(weights.data)
        return module

    monkeypatch.setattr("samebits.tools.convert.tosa.export_module", with_wrong_weights)
    with pytest.raises(samebits.VerificationError, match="differs"):
        samebits.convert(corpus.model(name), tmp_path / f"wrong.{suffix}")
    assert not list(tmp_path.iterdir())
