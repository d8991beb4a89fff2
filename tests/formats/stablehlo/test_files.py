"""The three kinds of file, their names, and what is refused."""

import importlib.util
import re
import subprocess
import sys

import numpy as np
import pytest

import samebits
from samebits import BackendError, InvalidModelError, Session, UnsupportedError
from samebits.formats.stablehlo import parsing
from samebits.formats.stablehlo.module import CUSTOM_CALLS
from samebits.loader import Source
from samebits.runners import RUNNERS, Job, RunFailure, execute
from tests.formats.stablehlo.exports import exported, jax_modules, normal, run, serialized
from tests.support.checks import assert_same_bits

X = normal(2, 3)


def function_of(body, takes="%x: tensor<2xf32>", gives="tensor<2xf32>"):
    return f"func.func @main({takes}) -> {gives} {{\n{body}\nreturn %y : {gives}\n}}".encode()


def test_text_bytecode_and_exported_are_one_model(in_process):
    def function(image, scale):
        return {"sum": image + scale["by"], "parts": (-image, image[0])}

    for shapes in (None, ["b, 3"] * 2):
        made = exported(lambda image, by: function(image, {"by": by}), X, X, shapes=shapes)
        for file in (made.mlir_module().encode(), made.mlir_module_serialized, made):
            session = Session(file, backend="reference")
            assert [x.name for x in session.inputs] == ["image", "by"]
            assert [y.name for y in session.outputs] == ["parts.0", "parts.1", "sum"]
            assert_same_bits(run(session, X, X), [-X, X[0], X + X])


def test_an_export_for_several_platforms_takes_the_cpu_s_branch(in_process):
    *_, lax = jax_modules()
    model = serialized(
        lambda x: lax.platform_dependent(x, cpu=lambda x: x + 1, default=lambda x: x - 1),
        X,
        platforms=("tpu", "cpu"),
    )
    assert_same_bits(run(Session(model, backend="reference"), X), [X + 1])


def test_all_refusals_come_in_one_message_with_their_lines(in_process):
    jax, jnp, lax = jax_modules()

    def function(x):
        with jax.named_scope("spectrum"):
            power = abs(jnp.fft.rfft(x))
        return lax.linalg.triangular_solve(power[:, :2], x, left_side=True), jnp.linalg.qr(x)[1]

    with pytest.raises(UnsupportedError) as refusal:
        Session(serialized(function, X, shapes=["2, 3"]), backend="reference")
    place = rf"\({re.escape(__file__)}:(\d+)\)"
    found = re.findall(rf"(stablehlo\.[\w @]+).*, at '(.*?)' {place}", str(refusal.value))
    lines = {kind: int(line) - function.__code__.co_firstlineno for kind, _, line in found}
    assert lines["stablehlo.fft"] == 2 and found[0][1].startswith("spectrum/")
    assert lines["stablehlo.custom_call @lapack_sgeqrf_ffi"] == 3


@pytest.mark.parametrize(
    ("text", "error", "words"),
    [
        (function_of("%y = stablehlo.abs %z : tensor<2xf32>"), InvalidModelError, "line 2"),
        (function_of("%y = stablehlo.new %x : tensor<2xf32>"), UnsupportedError, "upgrade jax"),
        (
            function_of("%y = stablehlo.abs %x {exact = true} : tensor<2xf32>"),
            UnsupportedError,
            r"stablehlo.abs with the attribute exact, at 'abs' \(line 2\)",
        ),
        (
            function_of("%y = call @main(%x) : (tensor<2xf32>) -> tensor<2xf32>"),
            UnsupportedError,
            "calls itself",
        ),
        (
            function_of("%y = stablehlo.constant dense_resource<__elided__> : tensor<2xf32>"),
            UnsupportedError,
            "kept outside",
        ),
        (
            function_of(
                "%y = stablehlo.convert %x : (tensor<2xf8E5M2>) -> tensor<2xf32>",
                "%x: tensor<2xf8E5M2>",
            ),
            UnsupportedError,
            "values of type f8E5M2, at 'arg0'",
        ),
        *(
            (
                function_of(f"%y = stablehlo.custom_call {call} -> tensor<2xf32>"),
                InvalidModelError,
                "do not fit",
            )
            for call in (
                "@mhlo.erf(%x, %x) : (tensor<2xf32>, tensor<2xf32>)",
                '@mhlo.topk(%x) {mhlo.attributes = {k = "two"}} : (tensor<2xf32>)',
                "@shape_assertion() : ()",
            )
        ),
        (
            function_of("%y = stablehlo.abs %x : tensor<2xf32>").replace(b"@main", rb'@"m\FF"'),
            InvalidModelError,
            "a name is not UTF-8",
        ),
        (b"module {}", InvalidModelError, "no function called main"),
    ],
)
def test_bad_text_gets_a_clear_error(in_process, text, error, words):
    with pytest.raises(error, match=words):
        Session(text, backend="reference")


def test_calls_cannot_multiply_without_end(in_process, monkeypatch):
    monkeypatch.setattr("samebits.formats.stablehlo.program.MAX_OPERATIONS", 100)
    call = "call @f{}({}) : (tensor<2xf32>) -> tensor<2xf32>"
    text = function_of("%y = stablehlo.abs %x : tensor<2xf32>")
    for depth in range(40):
        twice = f"%z = {call.format(depth, '%x')}\n%y = {call.format(depth, '%z')}"
        text = text.replace(b"@main", b"private @f%d" % depth) + b"\n" + function_of(twice)
    with pytest.raises(UnsupportedError, match="over 100 operations"):
        Source(text)


def test_a_cut_or_newer_file_gets_a_clear_error(in_process):
    made = exported(lambda x: x + 1, X)
    bytecode = made.mlir_module_serialized
    for file in (bytecode[:-20], bytes(made.serialize())[:400], bytecode[:30]):
        with pytest.raises(InvalidModelError, match=r"not valid StableHLO: .* copy it again"):
            Source(file)
    newer = bytecode.replace(b"StableHLO_v1.", b"StableHLO_v9.").replace(b"add_v1", b"add_v9")
    with pytest.raises(UnsupportedError, match=r"StableHLO 9\..*pip install --upgrade jax"):
        Source(newer)


def test_a_crash_of_the_parser_stays_in_its_process(monkeypatch):
    pytest.importorskip("jaxlib")
    monkeypatch.setattr(
        parsing, "_SERVE", "import os, signal; os.kill(os.getpid(), signal.SIGKILL)"
    )
    with pytest.raises(InvalidModelError, match="parser died"):
        Source(b"module { crashes }")


def test_jax_is_loaded_only_in_a_child_process():
    pytest.importorskip("jaxlib")
    text = function_of("%y = stablehlo.negate %x : tensor<2xf32>")
    program = (
        f"import sys, samebits.formats as formats; print(*formats.parse({text}).operator_names());"
        "print(any(name.startswith('jax') for name in sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.split() == ["stablehlo.negate", "False"]


def test_a_missing_extra_is_one_line(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(BackendError, match=r'^[^\n]*pip install "samebits\[jax\]"`\.$'):
        Source(b"module { unread }")


def test_the_runner_allows_just_the_custom_calls_that_are_read():
    from samebits.formats.stablehlo.reading import READERS

    assert {kind[1:] for kind in READERS if kind.startswith("@")} == CUSTOM_CALLS


QUANTIZED = b"""
!x = tensor<1x4x!quant.uniform<i8:f32, 0.5:1>>
!w = tensor<4x2x!quant.uniform<i8<-127:127>:f32:1, {0.25, 0.5}>>
!y = tensor<1x2x!quant.uniform<i8<-20:20>:f32, 0.375:-3>>
func.func @main(%real: tensor<1x4xf32>) -> (!x, !y) {
  %x = stablehlo.uniform_quantize %real : (tensor<1x4xf32>) -> !x
  %w = "stablehlo.constant"() {value = dense<[[1, 2], [3, 4], [5, 6], [-1, 9]]> : tensor<4x2xi8>}
    : () -> !w
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!x, !w) -> !y
  return %x, %y : !x, !y
}"""


def test_quantised_types_follow_the_specification_and_fuse(in_process):
    source = Source(QUANTIZED)
    assert [node.op.name for node in source.model.read().nodes] == ["Quantize", "FullyConnected"]
    assert source.model.outputs[1].quantization.zero_point == -3
    x, y = run(Session(source, backend="reference"), np.float32([[0.25, 0.75, 2, 3]]))
    assert x.tolist() == [[2, 2, 5, 7]]  # the zero point is added before a tie is rounded
    assert y.tolist() == [[3, 20]]  # 2.25 / 0.375 - 3, and 21 / 0.375 - 3 limited to 20


def test_narrow_weights_are_read_in_both_of_mlir_s_spellings(in_process):
    for count in (4, 128):
        numbers = [at % 16 - 8 for at in range(count)]
        for element in ("i4", "bf16"):
            given = [float(n) for n in numbers] if element == "bf16" else numbers
            kind, result = f"tensor<{count}x{element}>", f"tensor<{count}xf32>"
            body = f"%w = stablehlo.constant dense<{given}> : {kind}\n"
            body += f"%y = stablehlo.convert %w : ({kind}) -> {result}"
            (y,) = run(Session(function_of(body, "", result), backend="reference"))
            assert y.tolist() == numbers


def test_jax_shows_its_tensors_and_runs_no_host_code(in_process):
    jax, jnp, _ = jax_modules()

    def function(x):
        with jax.named_scope("block"):
            return jnp.abs(jax.nn.relu(x - 1) - 2)

    job = Job(serialized(function, X, shapes=["b, 3"]), watch=["block/relu/max", "missing"])
    plain, fed = execute(RUNNERS["jax"], job, [{"x": X}, {"x": X, "block/relu/max": X.ravel()}])
    rectified = np.maximum(X - 1, 0)
    assert_same_bits([*plain.outputs, *plain.tensors.values()], [abs(rectified - 2), rectified])
    assert_same_bits([*fed.outputs, *fed.tensors.values()], [abs(X - 2), rectified])
    call = "stablehlo.custom_call @xla_ffi_python_cpu_callback(%x)"
    calling = function_of(f"%y = {call} : (tensor<2xf32>) -> tensor<2xf32>")
    failure = execute(RUNNERS["jax"], Job(calling), [{"arg0": X[:, 0]}])
    assert isinstance(failure, RunFailure) and "may run code on the host" in failure.message


@pytest.mark.slow
def test_quantised_types_convert_and_jax_verifies_them(in_process, tmp_path):
    report = samebits.convert(QUANTIZED, tmp_path / "model.tflite")
    assert "against JAX" in report.verification.method


@pytest.mark.slow
def test_no_damage_to_a_file_gets_past_the_child_process():
    jax, *_ = jax_modules()
    file = serialized(lambda x: jax.nn.softmax(x @ X.T).argmax(1), X, shapes=["b, 3"])
    for rng in map(np.random.default_rng, range(40)):
        damaged = np.frombuffer(file, np.uint8).copy()
        damaged[rng.integers(len(file), size=2)] = rng.integers(256, size=2)
        try:
            run(Session(damaged.tobytes(), backend="reference"), X)
        except samebits.SamebitsError as error:
            assert "Traceback" not in str(error)


def test_an_attribute_that_the_parser_has_no_memory_for(in_process, monkeypatch):
    def parse(*_):
        raise MemoryError("std::bad_alloc")  # as for a padding of `dense<0>` with 2³¹ rows

    monkeypatch.setattr("jaxlib.mlir.ir.Module.parse", parse)
    with pytest.raises(InvalidModelError, match="runs out of memory on it"):
        Source(b"module { expands }")
