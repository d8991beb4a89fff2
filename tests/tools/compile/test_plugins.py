"""A library as LiteRT's delegate and as ONNX Runtime's provider, against `reference`."""

import mmap
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter, load_delegate

from samebits import Session
from samebits.tools.compile.platforms import platform_named
from tests.support.onnx_models import onnx_model
from tests.support.plugins import (
    as_bytes,
    interpreter,
    invoke,
    library_of,
    onnxruntime,
    provider_options,
)
from tests.support.requests import requested_models
from tests.support.signature_models import accumulator, told_by
from tests.support.stateful_models import running_total, sequence, summing_rnn
from tests.support.tflite_models import edited, op, subgraph, tensor, tflite_model

RNG = np.random.default_rng(0)
WEIGHTS = RNG.standard_normal((8, 8), np.float32)
UNKNOWN = "samebits: this model was not compiled into the library"
WIDER = r'has the shape 10x8, .* again with --shape "x=1\.\.10x8"'
NAME = "SameBits"


def rows(count):
    return RNG.standard_normal((count, 8), np.float32)


def dense(weights=WEIGHTS, **options):
    x, h, y = (tensor("float32", [1, 8], name=name, shapeSignature=[-1, 8]) for name in "xhy")
    layer = op("FULLY_CONNECTED", [x, weights, None], h, **options)
    return tflite_model(layer, op("TANH", [h], y))


def weightless(kind="TANH"):
    """Besides its result, it returns its input, and the result again."""
    x, y = (tensor("float32", [1, 8], name=name) for name in "xy")
    return tflite_model(op(kind, [x], y), outputs=[y, x, y])


def unaligned():
    """LiteRT works on a copy of its one constant."""
    x, y, addend = tensor("int64", [1]), tensor("int64", [1]), np.int64([0x1234567])
    content = tflite_model(op("ADD", [x, addend], y))
    files = (edited(content, lambda m, n=n: setattr(m, "metadataBuffer", [0] * n)) for n in (1, 2))
    return next(file for file in files if file.index(addend.tobytes()) % 8)


def nameless():
    def strip(model):
        for x in model.subgraphs[0].tensors:
            x.name = None

    x, y = (tensor("float32", [1, 8]) for _ in range(2))
    return edited(tflite_model(op("MUL", [x, WEIGHTS[:1]], y)), strip)


def branching():
    def branch(kind):
        return subgraph(op(kind, [tensor("float32", [1, 8])], tensor("float32", [1, 8])))

    operands = [tensor("bool", [1], name="which"), tensor("float32", [1, 8], name="x")]
    node = op("IF", operands, tensor("float32", [1, 8]), thenSubgraphIndex=1, elseSubgraphIndex=2)
    return tflite_model(node, subgraphs=[branch("TANH"), branch("LOGISTIC")])


def positives():
    x, mask = tensor("float32", [1, 8], name="x"), tensor("bool", [1, 8])
    where = op("WHERE", [mask], tensor("int64", [1, 2]))
    return tflite_model(op("GREATER", [x, [0.0]], mask), where)


def dense_onnx(weights=WEIGHTS, inputs="", nodes="", outputs=""):
    graph = f"(float[n, 8] x {inputs}) => (float[n, 8] y {outputs})"
    return onnx_model(f"{graph} {{ h = MatMul(x, w) y = Tanh(h) {nodes} }}", w=weights)


def save_external(weights, path):
    path.parent.mkdir(exist_ok=True)
    model = onnx.load_from_string(dense_onnx(weights))
    onnx.save(model, path, save_as_external_data=True, location="w.bin", size_threshold=0)
    return path


CHOICE = """(float[1, 8] x, bool which) => (float[1, 8] y) { y = If(which) <
    then_branch = a () => (float[1, 8] t) { t = Tanh(x) },
    else_branch = b () => (float[1, 8] e) { e = Exp(x) }> }"""
NONZERO = """(float[1, 8] x) => (int64[2, k] y, int64[2] folded) {
    r = Relu(x) y = NonZero(r) folded = Shape(x) }"""
LOOKUP = """(int64[1] i) => (float[1, 8] y) {
    row = Gather(w, i) noise = RandomNormalLike(row) y = Add(row, noise) }"""
FILES = {
    "dense.tflite": dense(),
    "sum.tflite": tflite_model(op("ADD", [sequence("a"), sequence("b")], sequence("y"))),
    "weightless.tflite": weightless(),
    "unaligned.tflite": unaligned(),
    "nameless.tflite": nameless(),
    "branching.tflite": branching(),
    "frozen.tflite": edited(branching(), lambda x: setattr(x, "description", "frozen")),
    "positives.tflite": positives(),
    "signatures.tflite": accumulator(),
    "total.tflite": running_total(),
    "rnn.tflite": tflite_model(summing_rnn(sequence("x"), sequence("y"))),
    "dense.onnx": dense_onnx(inputs=", float[n, m] unused"),
    "overridable.onnx": dense_onnx(inputs=", float[8, 8] w"),
    "folded.onnx": dense_onnx(nodes="c = Tanh(w)", outputs=", float[8, 8] c"),
    "choice.onnx": onnx_model(CHOICE),
    "frozen.onnx": onnx_model(CHOICE, 18),
    "nonzero.onnx": onnx_model(NONZERO),
    "lookup.onnx": onnx_model(LOOKUP, w=WEIGHTS),
}
SHAPES = {
    "dense.tflite": ["x=1..9x8"],
    "total.tflite": ["x=2", "x=3"],
    "dense.onnx": ["x=1..9x8", "unused=1..9x2"],
    "overridable.onnx": ["x=2x8", "x=3x8"],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("plugins")


@pytest.fixture(scope="module")
def library(folder):
    external = [save_external(WEIGHTS * n, folder / f"external{n}/model.onnx") for n in (1, 2)]
    models, host = requested_models(external), platform_named("host")
    for name, content in FILES.items():
        (folder / name).write_bytes(content)
        frozen = ["which=true"] * name.startswith("frozen")
        models += requested_models([folder / name], SHAPES.get(name, ()), frozen)
    path = library_of(models, folder / "out", host.up_to(host.isas[0].name))
    onnxruntime.register_execution_provider_library(NAME, path)
    yield path
    onnxruntime.unregister_execution_provider_library(NAME)


def expected(path, *inputs):
    session = path if isinstance(path, Session) else Session(path, backend="reference")
    return as_bytes(session.run(dict(zip((x.name for x in session.inputs), inputs))).values())


def at_once(run, path):
    """Four threads each run at several sizes."""
    inputs = [rows(count) for count in (1, 9, 4, 7)]
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda at: [as_bytes(run(at, inputs[at])) for _ in range(50)], range(4))
        assert list(found) == [[expected(path, x)] * 50 for x in inputs]


class TestLiteRt:
    def test_sizes_that_vary(self, library, folder):
        path = folder / "dense.tflite"
        litert = interpreter(library, path)
        for x in map(rows, (1, 9, 2)):
            assert as_bytes(invoke(litert, x)) == expected(path, x)
        assert as_bytes(invoke(Interpreter(str(path)), x)) != expected(path, x)
        with pytest.raises(RuntimeError, match=WIDER):
            invoke(litert, rows(10))
        assert as_bytes(invoke(litert, x)) == expected(path, x)

    def test_a_refused_shape_comes_with_an_option_for_each_input(self, library, folder):
        x = np.ones((1, 5, 1), "f4")
        with pytest.raises(RuntimeError, match=r'with --shape "a=1x2..5x1" --shape "b=1x2..5x1"\n'):
            invoke(interpreter(library, folder / "sum.tflite"), x, x)

    def test_the_delegate_says_once_what_it_runs(self, library, folder, capfd):
        delegates = [load_delegate(library)]
        for name in ("dense", "dense", "signatures"):
            Interpreter(str(folder / f"{name}.tflite"), None, delegates, num_threads=2)
        said = re.findall(r"runs all of (\w+), with \w+ on 2 threads", capfd.readouterr().err)
        assert said == ["dense", "signatures"]

    @pytest.mark.parametrize("name", ["weightless", "nameless", "positives"])
    def test_from_memory(self, name, library, folder):
        path = folder / f"{name}.tflite"
        litert = interpreter(library, model_content=path.read_bytes())
        for x in np.float32([[[1, 2] * 4], [[1, -2] * 4], [[3, 1] * 4]]):
            assert as_bytes(invoke(litert, x)) == expected(path, x)

    def test_an_unaligned_constant(self, library, folder):
        (y,) = invoke(interpreter(library, folder / "unaligned.tflite"), np.int64([1]))
        assert y.tolist() == [0x1234568]

    def test_branches(self, library, folder):
        path, x = folder / "branching.tflite", rows(1)
        for which in np.array([[True], [False]]):
            found = invoke(interpreter(library, path), which, x)
            assert as_bytes(found) == expected(path, which, x)

    def test_a_frozen_input_must_have_its_value(self, library, folder):
        path, x, true = folder / "frozen.tflite", rows(1), np.array([True])
        litert = interpreter(library, path)
        assert as_bytes(invoke(litert, true, x)) == expected(path, true, x)
        with pytest.raises(RuntimeError, match="input 'which' does not have the value"):
            invoke(litert, ~true, x)

    def test_each_interpreter_keeps_its_resource_variables_through_resizes(self, library, folder):
        path, delegates = str(folder / "total.tflite"), [load_delegate(library)]
        pairs = [(Interpreter(path, None, delegates), Interpreter(path)) for _ in range(2)]
        for turn, length in enumerate((2, 2, 3, 2, 2, 3, 3)):
            ours, theirs = (invoke(x, np.full(length, turn, "i4")) for x in pairs[turn % 2])
            assert as_bytes(ours) == as_bytes(theirs)
        assert ours[0][0] > turn

    def test_variable_tensors_can_be_read_written_and_reset(self, library, folder):
        def story(litert):
            ones, state = np.ones((1, 2, 1), "f4"), 4
            seen = [*invoke(litert, ones), *invoke(litert, ones), litert.get_tensor(state)]
            litert.reset_all_variables()
            seen += invoke(litert, ones)
            litert.set_tensor(state, np.full((1, 1), 7, "f4"))
            return [y.ravel().tolist() for y in (*seen, *invoke(litert, ones))]

        path, sums = folder / "rnn.tflite", [[1, 2], [3, 4], [4], [1, 2], [8, 9]]
        assert story(interpreter(library, path)) == story(Interpreter(str(path))) == sums

    def test_signatures_share_variables(self, library, folder):
        path, delegates = str(folder / "signatures.tflite"), [load_delegate(library)]
        ours = [Interpreter(path, None, delegates) for _ in range(2)]
        assert list(map(told_by, ours)) == [told_by()] * 2

    def test_interpreters_share_a_delegate(self, library, folder):
        path, delegates = folder / "dense.tflite", [load_delegate(library)]
        each = [Interpreter(str(path), None, delegates, num_threads=n) for n in (1, 2, 1, 3)]
        at_once(lambda at, x: invoke(each[at], x), path)

    @pytest.mark.parametrize(
        "content",
        [
            dense(np.where(WEIGHTS.max() == WEIGHTS, 0, WEIGHTS)),
            dense(fusedActivationFunction="RELU"),
            weightless("LOGISTIC"),
            edited(dense(), lambda x: setattr(x, "description", "x" * mmap.PAGESIZE)),
            # Its first tensors are where those of larger files would be, if they fitted its page.
            tflite_model(op("ADD", [tensor("float32", [1]), [1.0]], tensor("float32", [1]))),
        ],
        ids=["weight", "option", "operator", "layout", "tiny"],
    )
    def test_another_model_is_declined(self, content, library, tmp_path):
        (path := tmp_path / "dense.tflite").write_bytes(content)
        with pytest.raises(RuntimeError, match=UNKNOWN):
            interpreter(library, path)

    def test_fallback(self, library, tmp_path, capfd):
        (path := tmp_path / "other.tflite").write_bytes(dense(-WEIGHTS))
        x, litert = rows(1), interpreter(library, path, {"fallback": 1})
        assert UNKNOWN in capfd.readouterr().err
        assert as_bytes(invoke(litert, x)) == as_bytes(invoke(Interpreter(str(path)), x))

    def test_another_delegate_first(self, library, folder):
        delegates = [load_delegate(library), load_delegate(library)]
        with pytest.raises(RuntimeError, match="another delegate has part of the graph"):
            Interpreter(str(folder / "dense.tflite"), None, delegates)

    @pytest.mark.parametrize("options", [{"threads": 0}, {"threads": "2x"}, {"thread": 2}])
    def test_bad_options(self, options, library):
        with pytest.raises(ValueError, match=r"Give 1 to 256|there is no option 'thread'"):
            load_delegate(library, options)


@pytest.mark.usefixtures("library")
class TestOnnxRuntime:
    @staticmethod
    def session(path, options=None):
        return onnxruntime.InferenceSession(path, options or provider_options(NAME))

    @staticmethod
    def declined(message):
        return pytest.raises(onnxruntime.capi._pybind_state.InvalidArgument, match=message)

    def test_sizes_that_vary(self, folder):
        path = folder / "dense.onnx"
        session = self.session(path)
        for x in map(rows, (1, 9, 2)):
            inputs = {"x": x, "unused": x[:, :2]}
            assert as_bytes(session.run(None, inputs)) == expected(path, *inputs.values())
        own = onnxruntime.InferenceSession(path).run(None, inputs)
        assert as_bytes(own) != expected(path, *inputs.values())
        with self.declined(WIDER):
            session.run(None, {"x": rows(10), "unused": rows(10)})

    @pytest.mark.parametrize("name", ["nonzero", "external1/model", "external2/model"])
    def test_same_bytes(self, name, folder):
        path = folder / f"{name}.onnx"
        session = self.session(path)
        for x in (rows(1), -abs(rows(1)), abs(rows(1))):
            assert as_bytes(session.run(None, {"x": x})) == expected(path, x)

    @pytest.mark.parametrize("name", ["choice", "frozen"])
    @pytest.mark.parametrize("which", [True, False])
    def test_branches_and_frozen_inputs(self, name, which, folder):
        path, inputs = folder / f"{name}.onnx", {"x": rows(1), "which": np.array(which)}
        is_refused = name == "frozen" and not which
        with self.declined("input 'which' does not have") if is_refused else nullcontext():
            found = self.session(path).run(None, inputs)
            assert as_bytes(found) == expected(path, *inputs.values())

    def test_an_initializer_that_is_an_input_must_keep_its_value(self, folder):
        path = folder / "overridable.onnx"
        session = self.session(path)
        for inputs in ({"x": rows(3)}, {"x": rows(2), "w": WEIGHTS}):
            assert as_bytes(session.run(None, inputs)) == expected(path, inputs["x"])
        with self.declined("input 'w' does not have the value"):
            session.run(None, {"x": rows(2), "w": -WEIGHTS})

    def test_an_output_that_was_folded_to_other_bits(self, folder):
        path, x, options = folder / "folded.onnx", rows(1), provider_options(NAME)
        with self.declined("has computed output 'c' itself.*ORT_DISABLE_ALL"):
            self.session(path).run(None, {"x": x})
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        assert as_bytes(self.session(path, options).run(None, {"x": x})) == expected(path, x)

    def test_each_session_has_its_own_state(self, folder):
        path, x = folder / "lookup.onnx", np.array([3])
        pairs = [(self.session(path), Session(path, backend="reference")) for _ in range(2)]
        for session, ours in (*pairs, *pairs):
            assert as_bytes(session.run(None, {"i": x})) == expected(ours, x)

    def test_an_invalid_value(self, folder):
        with self.declined("got 8, but"):
            self.session(folder / "lookup.onnx").run(None, {"i": np.array([8])})

    def test_an_output_in_the_memory_of_an_input(self, folder):
        path, x = folder / "overridable.onnx", rows(3)
        session, value = self.session(path), onnxruntime.OrtValue.ortvalue_from_numpy(x.copy())
        binding = session.io_binding()
        binding.bind_ortvalue_input("x", value)
        binding.bind_ortvalue_output("y", value)
        session.run_with_iobinding(binding)
        assert as_bytes([value.numpy()]) == expected(path, x)

    def test_threads_share_a_session(self, folder):
        path = folder / "dense.onnx"
        session = self.session(path, provider_options(NAME, threads="2"))
        at_once(lambda _, x: session.run(None, {"x": x, "unused": x}), folder / "overridable.onnx")

    def test_other_files_are_declined(self, folder, tmp_path):
        (path := tmp_path / "dense.onnx").write_bytes(dense_onnx(-WEIGHTS, ", float[n, m] unused"))
        with self.declined(UNKNOWN):
            self.session(path)
        with self.declined(r"the external data in 'w\.bin' is not what was compiled"):
            self.session(save_external(-WEIGHTS, tmp_path / "model.onnx"))
        with self.declined("Open the session from a path"):
            self.session((folder / "dense.onnx").read_bytes())

    @pytest.mark.parametrize("how", ["shared", "external", "file"])
    def test_weights_from_the_options_are_declined(self, how, folder):
        options, other = provider_options(NAME), -WEIGHTS
        value = onnxruntime.OrtValue.ortvalue_from_numpy(other)
        if how == "shared":
            options.add_initializer("w", value)
        elif how == "external":
            options.add_external_initializers(["w"], [value])
        else:
            options.add_external_initializers_from_files_in_memory(["w.bin"], [other], [256])
        with self.declined("the session's options replace 'w"):
            self.session(folder / "external1/model.onnx", options)

    def test_fallback(self, tmp_path, capfd):
        (path := tmp_path / "other.onnx").write_bytes(dense_onnx(-WEIGHTS))
        inputs, session = {"x": rows(1)}, self.session(path, provider_options(NAME, fallback="1"))
        assert UNKNOWN in capfd.readouterr().err
        own = onnxruntime.InferenceSession(path).run(None, inputs)
        assert as_bytes(session.run(None, inputs)) == as_bytes(own)

    def test_a_bad_option(self, folder):
        with self.declined("there is no option 'thread'"):
            self.session(folder / "dense.onnx", provider_options(NAME, thread="2"))
