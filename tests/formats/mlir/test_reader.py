"""TOSA's MLIR text, as other compilers print it."""

import numpy as np
import pytest

import samebits
from samebits.formats import parse
from tests.formats.tosa.tools import needs_tosa_tools, reprinted
from tests.support.command import samebits as command

# As LLVM 22 prints it. The regions use values from around them, and `total` is a variable.
CONTROL_FLOW = """\
// x doubles n times, and is then added to a running total or not
module attributes {tf.versions = {producer = 1 : i32}} {
  tosa.variable @total = dense<[1.0, 0x40000000]> : tensor<2xf32>
  func.func @run(%x: tensor<2xf32> {tf_saved_model.index_path = ["a \\22b\\22"]}, %n: tensor<i32>,
                 %keep: tensor<i1>) -> (tensor<2xf32>, tensor<2xf32>) {
    %zero = "tosa.const"() <{values = dense<0> : tensor<i32>}> : () -> tensor<i32>
    %one = "tosa.const"() <{values = dense<1> : tensor<i32>}> : () -> tensor<i32>
    %0:2 = tosa.while_loop (%i = %zero, %y = %x) : (tensor<i32>, tensor<2xf32>)
        -> (tensor<i32>, tensor<2xf32>) {
      %go = tosa.greater %n, %i : (tensor<i32>, tensor<i32>) -> tensor<i1>
      tosa.yield %go : tensor<i1>
    } do {
    ^bb0(%i: tensor<i32>, %y: tensor<2xf32>):
      %j = tosa.add %i, %one : (tensor<i32>, tensor<i32>) -> tensor<i32>
      %z = tosa.add %y, %y : (tensor<2xf32>, tensor<2xf32>) -> tensor<2xf32>
      tosa.yield %j, %z : tensor<i32>, tensor<2xf32>
    }
    %old = tosa.variable_read @total : tensor<2xf32>
    %new = tosa.cond_if %keep : tensor<i1> -> tensor<2xf32> {
      %sum = tosa.add %old, %0#1 : (tensor<2xf32>, tensor<2xf32>) -> tensor<2xf32>
      tosa.yield %sum : tensor<2xf32>
    } else {
      tosa.yield %old : tensor<2xf32>
    }
    tosa.variable_write @total, %new : tensor<2xf32>
    return %new, %x : tensor<2xf32>, tensor<2xf32>
  }
}
"""

# As LLVM 21 prints it, with the types that TensorFlow and torch-mlir give.
QUANTIZED = """\
func.func @main(%arg0: tensor<1x3xui8>) -> tensor<1x3xui8>
    attributes {tf.entry_function = {inputs = "image", outputs = "half"}} {
  %m = "tosa.const"() <{values = dense_resource<m> : tensor<1xi32>}> : () -> tensor<1xi32>
  %s = "tosa.const"() <{values = dense<"0x1E"> : tensor<1xi8>}> : () -> tensor<1xi8>
  %t = "tosa.const"() <{values = dense<31> : tensor<1xi8>}> : () -> tensor<1xi8>
  %u = "tosa.const"() <{values = dense<128> : tensor<1xui8>}> : () -> tensor<1xui8>
  %z = "tosa.const"() <{values = dense<0> : tensor<1xi8>}> : () -> tensor<1xi8>
  %0 = tosa.rescale %arg0, %m, %s, %u, %z {input_unsigned = true, output_unsigned = false,
    per_channel = false, rounding_mode = "SINGLE_ROUND", scale32 = true}
    : (tensor<1x3xui8>, tensor<1xi32>, tensor<1xi8>, tensor<1xui8>, tensor<1xi8>)
    -> tensor<1x3x!quant.uniform<i8<-127:127>:f32, 5.0e-01:3>>
  %1 = tosa.rescale %0, %m, %t, %z, %u {input_unsigned = false, output_unsigned = true,
    per_channel = false, rounding_mode = "SINGLE_ROUND", scale32 = true}
    : (tensor<1x3xi8>, tensor<1xi32>, tensor<1xi8>, tensor<1xi8>, tensor<1xui8>) -> tensor<1x3xui8>
  return %1 : tensor<1x3xui8>
}
{-# dialect_resources: { builtin: { m: "0x0400000000000040" } } #-}
"""


def function(*lines, takes="tensor<2xf32>"):
    body = "\n".join(lines)
    return f"func.func @main(%x: {takes}) {{\n{body}\nreturn %y : {takes}\n}}".encode()


def constant(values, type_):
    return function(
        f'%y = "tosa.const"() <{{values = {values} : tensor<{type_}>}}> : () -> tensor<{type_}>'
    )


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text,
        lambda text: b"\xef\xbb\xbf\n" + text.replace(b"\n", b"\r\n"),
        pytest.param(lambda x: reprinted(x, "--mlir-print-debuginfo"), marks=needs_tosa_tools),
        pytest.param(lambda x: reprinted(x, "--mlir-print-op-generic"), marks=needs_tosa_tools),
    ],
)
def test_control_flow_and_variables(saved):
    session = samebits.Session(saved(CONTROL_FLOW.encode()), backend="reference")
    given = {'a "b"': np.float32([1, -3]), "input_1": np.int32(3)}
    for keep, total in [(True, [9, -22]), (False, [9, -22]), (True, [17, -46])]:
        outputs = session.run(given | {"input_2": np.bool_(keep)})
        assert {n: y.tolist() for n, y in outputs.items()} == {
            "output_0": total,
            "output_1": [1, -3],
        }


def test_unsigned_ends_stay_unsigned():
    session = samebits.Session(QUANTIZED.encode(), backend="reference")
    half = session.run({"image": np.uint8([[0, 128, 254]])})["half"]
    assert (half.dtype, half.tolist()) == (np.uint8, [[64, 128, 191]])


@pytest.mark.parametrize(
    ("values", "type_", "expected"),
    [
        ('dense<"0x0501">', "9xi1", [1, 0, 1, 0, 0, 0, 0, 0, 1]),
        ('dense<"0x010001">', "3xi1", [1, 0, 1]),
        ('dense<"0xFF">', "9xi1", [1] * 9),
        ('dense<"0x080F07">', "3xi4", [-8, -1, 7]),
        ('dense<"0xFDFFFFFFFFFF">', "2xi48", [-3, -3]),
        ("dense<[[255], [-2]]>", "2x1xi8", [[-1], [-2]]),
        ("dense<[0xFC00, 5.0e-01]>", "2xf16", [-np.inf, 0.5]),
    ],
)
def test_the_spellings_of_constants(values, type_, expected):
    assert parse(constant(values, type_)).module.main.outputs[0].data.tolist() == expected


def test_unsigned_inputs_and_outputs_stay_so_in_other_commands(tmp_path):
    (path := tmp_path / "model.mlir").write_text(QUANTIZED)
    assert samebits.convert(path, tmp_path / "a.onnx").outputs[0].dtype == np.uint8
    assert samebits.convert(path, tmp_path / "a.tosa").outputs[0].dtype == np.int8


@needs_tosa_tools
def test_arms_model_agrees_on_unsigned_inputs_and_outputs(tmp_path):
    (path := tmp_path / "model.mlir").write_text(QUANTIZED)
    outcome = command("diff", path, f"{path}@tosa-ref")
    assert outcome.stdout.startswith("IDENTICAL") and "CAST" not in outcome.stdout


def test_everything_unsupported_is_named_with_its_line():
    content = function(
        "%a = arith.constant dense<[1.0,\n 2.0]> : tensor<2xf32> loc(#here)",
        "%b = tosa.reshape %a {new_shape = array<i64: 2>} : (tensor<2xf32>) -> tensor<2xf32>",
        "%c = tosa.cast %b : (tensor<2xf32>) -> tensor<2xui8>",
        "%y = tosa.abs %b : (tensor<2xf32>) -> tensor<?xf32>",
    )
    with pytest.raises(samebits.UnsupportedError) as refusal:
        parse(b'#here = loc(callsite("net.py":7:4 at "main.py":1:1))\n' + content)
    assert str(refusal.value).splitlines()[1:-1] == [
        "  arith.constant, at 'net.py:7'",
        "  tosa.reshape with the attribute new_shape, which TOSA 1.0 lacks, at 'line 5'",
        "  tosa.cast with unsigned tensors, at 'line 6'",
        "  tosa.abs with tensor<?xf32>, which is no static shape, at 'line 7'",
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CONTROL_FLOW.encode()[:700], "damaged MLIR: line 10 has"),
        (constant("dense_resource<__elided__>", "2xf32"), "lacks its weights"),
        (constant("dense<[1, 2, 3]>", "2xi8"), "it has 3 values"),
        (constant("dense<300>", "2xi8"), "300 does not fit int8"),
        (constant("dense<0>", "99999x99999x999xi8"), "elements"),
        (function("%y = tosa.reverse %x {axis = 4294967296} : () -> tensor<2xf32>"), "int32"),
        (function("%y = tosa.abs %x : () -> tensor<4294967296xf32>"), "beyond int32"),
        (function("%y = tosa.abs %w : (tensor<2xf32>) -> tensor<2xf32>"), "computes %w"),
        (CONTROL_FLOW.encode().replace(b"@run", b"@a() { return }\nfunc.func @b"), "2 public"),
    ],
)
def test_bad_files_get_the_cause(content, message):
    with pytest.raises(samebits.SamebitsError, match=message):
        parse(content)


@needs_tosa_tools
def test_our_own_export_runs_and_is_compared(tmp_path):
    (source := tmp_path / "in.mlir").write_text(CONTROL_FLOW)
    samebits.convert(source, path := tmp_path / "out.mlir")
    assert samebits.Session(path, backend="reference").inputs[0].name == 'a "b"'
    assert command("diff", f"{path}@reference", f"{path}@tosa-ref").status == 0


def test_the_copy_that_check_writes_is_still_text(tmp_path):
    (path := tmp_path / "model.mlir").write_text(CONTROL_FLOW)
    samebits.check(path, fix=tmp_path / "fixed.mlir")
    assert (tmp_path / "fixed.mlir").read_text() == CONTROL_FLOW
