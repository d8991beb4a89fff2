"""Operators that draw random numbers. Each draw advances a variable, as it does in LiteRT."""

from __future__ import annotations

from samebits.formats.ops.operands import constant_integer, constant_integers
from samebits.formats.ops.random import STATE_TYPE, Generator, Stream, advanced
from samebits.formats.tflite.call import Call, reads
from samebits.formats.tflite.variables import StateVariable, VariableTable
from samebits.ir import Value
from samebits.ir.graph import RANDOM_STATE

RANDOM_OPERATORS = frozenset(["MULTINOMIAL", "RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM"])


def next_generator(variables: VariableTable) -> Generator:
    variable = StateVariable(RANDOM_STATE)
    state = variables.read(variable, STATE_TYPE)
    variables.write(variable, advanced(state))
    return Generator(state)


def _stream(call: Call) -> Stream:
    seeds = f"seeds {call.option('seed', 0)} {call.option('seed2', 0)}"
    return Stream(next_generator(call.reading.variables), (call.name, seeds))


@reads("RANDOM_UNIFORM")
def random_uniform(call: Call, shape: Value) -> Value:
    return _stream(call).uniform(constant_integers(shape, "a shape"), call.results[0].dtype)


@reads("RANDOM_STANDARD_NORMAL")
def random_standard_normal(call: Call, shape: Value) -> Value:
    return _stream(call).normal(constant_integers(shape, "a shape"), call.results[0].dtype)


@reads("MULTINOMIAL")
def multinomial(call: Call, logits: Value, samples: Value) -> Value:
    count = constant_integer(samples, "a number of samples")
    return _stream(call).multinomial(logits, count, call.results[0].dtype)
