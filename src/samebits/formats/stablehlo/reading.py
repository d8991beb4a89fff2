"""From a block of operations to values."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from samebits import tosa
from samebits.errors import InvalidModelError, UnsupportedError, require, support
from samebits.formats.ops.arrays import broadcast_shapes, zeros
from samebits.formats.refusals import Refusals
from samebits.formats.stablehlo import operators  # noqa: F401  (it fills the table)
from samebits.formats.stablehlo.module import NARROW, HloBlock, HloOperation, Variable
from samebits.formats.stablehlo.operators.quantization import dequantized, quantized
from samebits.formats.stablehlo.recovery import recovered
from samebits.formats.stablehlo.tensor import ELEMENTWISE, READERS, HloCall, Reader, Tensor
from samebits.ir import Label, TensorType, Value

NEXT_STEP = "Export the model without them."
# These take quantised tensors as they are. Every other operator is defined on the real numbers.
_ON_STORED = {"bitcast_convert", "case", "constant", "get_dimension_size", "if", "while"}
_VIEWS = {"reshape", "broadcast_in_dim"}
# Attributes that only allow or ask for a way to compute. Ours is the most precise one.
_HINTS = {
    "indices_are_sorted",
    "is_stable",
    "known_expanding_dimensions",
    "known_nonexpanding_dimensions",
    "precision_config",
    "result_layout",
    "sharding",
    "source_layout",
    "xla_shape",
}


@cache
def _keywords(reader: Reader) -> set[str]:
    parameters = inspect.signature(reader).parameters.values()
    return {x.name for x in parameters if x.kind is x.KEYWORD_ONLY}


def _attributes(op: HloOperation) -> dict[str, Any]:
    """Those for the reader. This refuses whatever is unsupported for all shapes."""
    for x in (*op.operands, *op.results):
        is_weight = (
            x.uniform or op.kind == "constant" or (op.kind == "convert" and x in op.operands)
        )
        support(
            x.real_dtype and (is_weight or x.element not in NARROW), f"values of type {x.element}"
        )
    given = {name: x for name, x in op.attributes.items() if name not in _HINTS}
    if "TOLERANCE" not in str(given.get("result_accuracy")):
        given.pop("result_accuracy", None)
    for name in given.keys() - _keywords(READERS[op.kind]):
        raise UnsupportedError(f"the attribute {name}")
    return given


def _called(
    op: HloOperation, call: HloCall, operands: Sequence[Tensor], attributes: Mapping[str, Any]
) -> Tensor | Value | Sequence[Tensor | Value]:
    """MLIR has verified every operation except a custom call, which may be given anything."""
    try:
        return READERS[op.kind](call, *operands, **attributes)
    except (LookupError, TypeError, ValueError) as error:
        if not op.kind.startswith("@"):
            raise
        raise InvalidModelError(f"its operands or attributes do not fit ({error})") from error


def list_refusals(operations: Sequence[HloOperation], refusals: Refusals) -> None:
    """Add what is unsupported in operations that cannot be read for lack of their operands."""
    for op in (inner for outer in operations for inner in outer.walk()):
        if op.kind not in READERS:
            refusals.add(op.title, op.name)
        else:
            with refusals.reading(op.title, op.name):
                _attributes(op)


@dataclass(frozen=True)
class BlockReader:
    """Implements `HloCall`. `owner` is the operation whose region of scalars is being mapped."""

    lines: Mapping[str, str]
    tensors: dict[Variable, Tensor] = field(default_factory=dict)
    results: Sequence[Variable] = ()
    regions: Sequence[HloBlock] = ()
    name: str = ""
    owner: str = ""

    def run(self, region: HloBlock, arguments: Sequence[Tensor]) -> list[Tensor]:
        require(len(arguments) == len(region.parameters), "a region takes other operands")
        self.tensors.update(zip(region.parameters, arguments))
        refusals = Refusals(self.lines)
        for op in region.operations:
            for y in op.results:
                self.tensors.pop(y, None)
            if op.kind in READERS and all(x in self.tensors for x in op.operands):
                with refusals.reading(op.title, self.owner or op.name):
                    self.tensors.update(zip(op.results, self._read(op)))
                    continue
                list_refusals([x for inner in op.regions for x in inner.operations], refusals)
            else:
                list_refusals([op], refusals)
            self._stand_in_for(op.results)
        refusals.check(NEXT_STEP)
        support(all(y in self.tensors for y in region.results), "an operand that was refused")
        return [self.tensors[y] for y in region.results]

    def mapped(self, region: HloBlock, arguments: Sequence[Value]) -> list[Value]:
        variables = [*region.parameters, *region.results]
        support(not any(x.uniform for x in variables), "a body of quantised values")
        shape = broadcast_shapes(*(x.shape for x in arguments))
        given = [
            Tensor(tosa.reshape(x, (1,) * (len(shape) - x.rank) + x.shape), shape)
            for x in arguments
        ]
        results = replace(self, owner=self.name).run(region, given)
        return [y.value if y.rank else Tensor.filled(y.compact, shape).value for y in results]

    def _stand_in_for(self, results: Sequence[Variable]) -> None:
        """So that reading goes on, and one message has all that is refused."""
        for y in results:
            with suppress(UnsupportedError):
                if (shape := y.info.static_shape) is not None:
                    self.tensors[y] = Tensor.of(Value(TensorType(y.dtype, shape, y.quantization)))

    def _read(self, op: HloOperation) -> list[Tensor]:
        attributes, operands = _attributes(op), [self.tensors[x] for x in op.operands]
        if self.owner:
            is_scalar = all(x.shape == () for x in (*op.operands, *op.results))
            is_mappable = is_scalar and op.kind in {"constant", *_VIEWS, *ELEMENTWISE}
            support(is_mappable, "a place in the body of a reduction, a scatter or a sort")
            if op.kind in _VIEWS:
                return operands
        shapes = [y.info.static_shape for y in op.results]
        if shapes and all(shape and 0 in shape for shape in shapes):
            empty = (zeros(shape or (), y.dtype) for shape, y in zip(shapes, op.results))
            return [Tensor.of(tosa.annotate(x, y.quantization)) for x, y in zip(empty, op.results)]
        on_stored = op.kind in _ON_STORED
        operands = operands if on_stored else list(map(dequantized, operands))
        call = replace(self, results=op.results, regions=op.regions, name=op.name)
        found = recovered(op.kind, operands) or _called(op, call, operands, attributes)
        results = [
            Tensor.of(y) if isinstance(y, Value) else y
            for y in (found if isinstance(found, Sequence) else [found])
        ]
        require(len(results) == len(op.results), f"it gives {len(results)} results")
        for at, (y, declared) in enumerate(zip(results, op.results)):
            if not (y.kind or on_stored or y in operands):
                y.kind, y.operands, y.attributes = op.kind, operands, attributes
            if declared.uniform and not on_stored:
                y = results[at] = quantized(y, declared)
            if not self.owner:
                check_type(y, declared)
                if y.is_whole and not y.compact.is_constant:
                    y.compact.set_label(Label(declared.name, None, y.shape))
        return results


def check_type(y: Tensor, declared: Variable) -> None:
    sizes = zip(declared.shape or (), y.shape)
    require(
        y.dtype is declared.dtype
        and (declared.shape is None or len(declared.shape) == y.rank)
        and all(isinstance(size, str) or size == found for size, found in sizes),
        f"it gives {y.dtype}{list(y.shape)}, and declares {declared.info}",
    )
