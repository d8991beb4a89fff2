"""Operators of a user's own domain, defined in Python as a few standard ONNX operators."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np

import samebits.formats.onnx.operators  # noqa: F401  (fills READERS)
from samebits.errors import InputError, SamebitsError, support
from samebits.formats.onnx.operands import Narrow, numbers_of
from samebits.formats.onnx.protos import NodeProto
from samebits.formats.onnx.registry import READERS
from samebits.formats.onnx.structure import domain_of, qualified
from samebits.ir import Array, Shape, Value, constant, kind_of
from samebits.numerics.float_mode import ieee_mode

F = TypeVar("F", bound=Callable[..., Any])
Apply = Callable[[NodeProto, Mapping[str, Value], int], list[Value]]


@dataclass(frozen=True, eq=False)
class CustomTensor:
    """A tensor as the function of a custom operator sees it."""

    _name: str = field(repr=False)
    _value: Value

    @property
    def shape(self) -> Shape:
        return self._value.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._value.dtype.numpy

    @property
    def data(self) -> Array | None:
        """The contents, if they are known before the model runs."""
        return None if self._value.data is None else self._value.data.copy()


class Operators:
    """Each ONNX operator as a method: `op.Gemm(a, b, transB=1)`, or `op.Split(x, outputs=2)`."""

    def __init__(self, apply: Apply, opset: int):
        self._apply, self._opset = apply, opset
        self._names = map(str, itertools.count())

    def __getattr__(self, name: str) -> Callable[..., Any]:
        from onnx import defs

        if not defs.has(name):
            raise AttributeError(f"ONNX has no operator {name}")
        return partial(self._call, name)

    def _tensor(self, value: Value) -> CustomTensor:
        return CustomTensor(next(self._names), value)

    def _call(self, name: str, /, *operands: Any, outputs: int = 1, **attributes: Any) -> Any:
        from onnx import defs, helper, numpy_helper

        formal = [x.type_str for x in defs.get_schema(name, self._opset).inputs]
        kinds = formal + formal[-1:] * len(operands)
        dtypes = {kind: x.dtype for kind, x in zip(kinds, operands) if isinstance(x, CustomTensor)}
        tensors = [
            x
            if x is None or isinstance(x, CustomTensor)
            else self._tensor(_constant(x, dtypes.get(kind)))
            for kind, x in zip(kinds, operands, strict=not formal)
        ]
        results = [next(self._names) for _ in range(outputs)]
        for key, given in attributes.items():
            attributes[key] = (
                numpy_helper.from_array(given) if isinstance(given, np.ndarray) else given
            )
        node = helper.make_node(
            name, [x._name if x else "" for x in tensors], results, **attributes
        )
        values = self._apply(node, {x._name: x._value for x in tensors if x}, self._opset)
        return (
            CustomTensor(results[0], values[0])
            if outputs == 1
            else list(map(CustomTensor, results, values))
        )


def _constant(given: Any, dtype: np.dtype[Any] | None) -> Value:
    """A number or an array takes the type of the tensor that it must match, if there is one."""
    array = np.array(given)
    if dtype is None and array.dtype == np.float64 and not isinstance(given, np.ndarray):
        dtype = np.dtype(np.float32)
    if (
        dtype is not None
        and kind_of(dtype) != "f"
        and not np.array_equal(array.astype(dtype), array)
    ):
        raise ValueError(f"{given!r} is not a value of type {dtype}")
    return constant(np.asarray(array, dtype))


@dataclass(frozen=True)
class CustomOperator:
    name: str
    function: Callable[..., Any]
    opset: int

    def expand(
        self, apply: Apply, /, *operands: Value | None, **attributes: Any
    ) -> Sequence[Value]:
        parameters = inspect.signature(self.function).parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        for name, given in attributes.items():
            support(takes_any or name in parameters, f"the attribute {name}")
            attributes[name] = (
                numbers_of(given).data if isinstance(given, Value | Narrow) else given
            )
        op = Operators(apply, self.opset)
        try:
            with ieee_mode():
                found = self.function(op, *(x and op._tensor(x) for x in operands), **attributes)
            results = found if isinstance(found, tuple | list) else [found]
            if any(y is None for y in results):
                raise TypeError("it returned None")
            return [op.Identity(y)._value for y in results]  # so the cache key covers them
        except SamebitsError:
            raise
        except Exception as error:
            raise InputError(
                f"the definition of {self.name} failed with {type(error).__name__}: {error}. "
                f"Correct {getattr(self.function, '__name__', 'it')}."
            ) from error


CUSTOM_OPERATORS: dict[str, CustomOperator] = {}


def is_definable(domain: str, name: str) -> bool:
    return bool(domain_of(domain)) and qualified(domain, name) not in READERS


def custom_operator(domain: str, name: str, *, opset: int = 21) -> Callable[[F], F]:
    """Define the ONNX operator `name` of your own `domain`, for every back end and export.

    The function gets `op`, which has a method for each standard operator of `opset`, then the
    node's inputs, and its attributes as keywords. It returns the output, or a tuple of them:

        @samebits.custom_operator("my.domain", "AddEyeLike")
        def add_eye_like(op, x, k=0):
            return op.Add(x, np.eye(*x.shape, k))
    """
    if not is_definable(domain, name):
        raise InputError(f"{name} is built in. Use a domain of your own, such as 'my.domain'.")

    def register(function: F) -> F:
        kind = qualified(domain, name)
        CUSTOM_OPERATORS[kind] = CustomOperator(kind, function, opset)
        return function

    return register
