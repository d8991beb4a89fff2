"""StableHLO files to damage: each result of the operators' tests, as text and as bytecode."""

import os
import pickle
import re
import signal
import traceback
from functools import partial

from samebits import SamebitsError
from samebits.formats.stablehlo import parsing
from samebits.formats.stablehlo.module import CUSTOM_CALLS
from tests.formats.stablehlo import test_operators as cases
from tests.formats.stablehlo.exports import exported, jax_modules
from tests.formats.stablehlo.test_files import QUANTIZED
from tests.fuzz.damage import Editor, other_number
from tests.fuzz.kind import VARIANTS, ModelKind, in_helper
from tests.fuzz.mlir_text import MlirText

LOCATION = r'(?m)^#loc.*\n| loc\((?:"[^"]*"|\(#loc\d*\)|[^()"])*\)'
ALIKE = [
    """abs cbrt ceil cosine count_leading_zeros exponential exponential_minus_one floor log
    log_plus_one logistic negate not popcnt round_nearest_afz round_nearest_even rsqrt sign sine
    sqrt tan tanh""",
    """add and atan2 divide maximum minimum multiply or power remainder shift_left
    shift_right_arithmetic shift_right_logical subtract xor""",
    "bitcast_convert convert reshape uniform_dequantize uniform_quantize",
]
SYNONYMS = [
    *([f"stablehlo.{name}" for name in names.split()] for names in ALIKE),
    sorted(CUSTOM_CALLS),
    ["EQ", "NE", "LT", "LE", "GT", "GE"],
    ["FLOAT", "TOTALORDER", "SIGNED", "UNSIGNED"],
]

# MLIR checks nothing about a custom call.
UNVERIFIED = b"""
func.func @main(%x: tensor<4xf32>) -> (tensor<2xf32>, tensor<2xi32>, tensor<3xf32>) {
  %true = stablehlo.constant dense<true> : tensor<i1>
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %k = stablehlo.constant dense<2> : tensor<i32>
  %two = stablehlo.constant dense<[2]> : tensor<1xi32>
  %one = stablehlo.constant dense<[1]> : tensor<1xi32>
  %none = stablehlo.constant dense<[[0, 0]]> : tensor<1x2xi32>
  stablehlo.custom_call @shape_assertion(%true, %k) {error_message = "{0}"}
    : (tensor<i1>, tensor<i32>) -> ()
  %a = stablehlo.custom_call @mhlo.erf(%x) : (tensor<4xf32>) -> tensor<4xf32>
  %b = stablehlo.custom_call @Sharding(%a) : (tensor<4xf32>) -> tensor<4xf32>
  %c, %d = stablehlo.custom_call @mhlo.topk(%b) {mhlo.attributes = {k = 2, largest = true}}
    : (tensor<4xf32>) -> (tensor<2xf32>, tensor<2xi32>)
  %e, %f = stablehlo.custom_call @stablehlo.dynamic_top_k(%x, %k)
    : (tensor<4xf32>, tensor<i32>) -> (tensor<2xf32>, tensor<2xi32>)
  %g = stablehlo.custom_call @stablehlo.dynamic_reduce_window(
    %x, %zero, %two, %one, %one, %one, %none) {called_computations = [@sum]}
    : (tensor<4xf32>, tensor<f32>, tensor<1xi32>, tensor<1xi32>, tensor<1xi32>, tensor<1xi32>,
       tensor<1x2xi32>) -> tensor<3xf32>
  return %c, %f, %g : tensor<2xf32>, tensor<2xi32>, tensor<3xf32>
}
func.func private @sum(%a: tensor<f32>, %b: tensor<f32>) -> tensor<f32> {
  %c = stablehlo.add %a, %b : tensor<f32>
  return %c : tensor<f32>
}"""


def export_result(name, position, as_text):
    """JAX leaves out whatever this result does not need."""
    jax, *_ = modules = jax_modules()
    jax.config.update("jax_traceback_in_locations_limit", 0)  # or most bytes would be locations
    function, *arrays = getattr(cases, name)(*modules)

    def one_result(*operands):
        results = jax.tree.leaves(function(*operands))
        return results[position % len(results)]

    made = exported(one_result, *arrays, shapes=cases.SYMBOLIC_SHAPES.get(name))
    if as_text:
        return re.sub(LOCATION, "", made.mlir_module()).encode()
    return bytes(made.serialize()) if position % 2 else made.mlir_module_serialized


def stablehlo_families(as_text):
    parsing.run_parser = run_parser_in_a_fork
    for case in cases.EVERY_CASE:
        for position in range(VARIANTS):
            yield case.__name__, partial(in_helper, export_result, case.__name__, position, as_text)
    if as_text:
        yield "quantised", lambda: QUANTIZED
        yield "custom calls", lambda: UNVERIFIED


def run_parser_in_a_fork(content):
    """A new process would take half a second for each file, and hide our own exceptions."""
    from samebits.formats.stablehlo.extraction import extract

    readable, writable = os.pipe()
    if not (child := os.fork()):
        try:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            signal.alarm(60)
            try:
                answer = extract(content)
            except SamebitsError as error:
                answer = error
            except Exception:
                answer = RuntimeError(" ".join(traceback.format_exc(-1).split()[4:]))
            with os.fdopen(writable, "wb") as pipe:
                pickle.dump(answer, pipe)
        finally:
            os._exit(0)
    os.close(writable)
    with os.fdopen(readable, "rb") as pipe:
        answer = pipe.read()
    if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) == -signal.SIGALRM:
        raise TimeoutError("MLIR's parser hangs")
    return status, answer, b""


class Bytecode(Editor):
    """The tree is the list of bytes. Edits keep the length, since sections start with theirs."""

    parse, write = list, bytes

    def number(self, tree, found, rng):
        """Counts, indices and most attributes are varints. One of a single byte is odd."""
        text = {at for x in re.finditer(rb"[ -~\0]{24,}", bytes(tree)) for at in range(*x.span())}
        at = rng.choice([at for at, byte in enumerate(tree) if byte & 1 and at not in text])
        tree[at] = (other_number(tree[at] >> 1, rng) << 1 | 1) & 0xFF

    def operator(self, tree, found, rng):
        if names := list(re.finditer(rb"[a-z_]+(?=_v\d\0)", bytes(tree))):
            old = rng.choice(names)
            if others := [x for x in " ".join(ALIKE).split() if len(x) == len(old[0])]:
                tree[old.start() : old.end()] = rng.choice(others).encode()

    def edits(self):
        return self.number, self.number, self.operator


STABLEHLO = ModelKind("stablehlo", 0.25, partial(stablehlo_families, True), MlirText(SYNONYMS))
BYTECODE = ModelKind("bytecode", 0.1, partial(stablehlo_families, False), Bytecode())
