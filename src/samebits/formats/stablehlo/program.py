"""A file as one MLIR function of StableHLO operators, by way of jaxlib's bindings.

MLIR may crash on a damaged file, so only child processes import this module.
"""

from __future__ import annotations

import re
import signal
import sys
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir._mlir_libs import _chlo, _jax_mlir_ext, _mlirHlo, _sdy, _stablehlo
from jaxlib.mlir.passmanager import PassManager

from samebits.errors import InvalidModelError, UnsupportedError, require, support
from samebits.formats.stablehlo import naming
from samebits.formats.stablehlo.exported import unwrap
from samebits.ir import Shape

MAX_OPERATIONS = 1 << 20  # after inlining, by which a small file can multiply them without end
_PARSING_SECONDS, _PARSED_PER_SECOND = 2, 100_000  # of CPU time, and bytes
_BYTECODE = b"ML\xefR"
_CALLEES = {"func.call": "callee", "stablehlo.composite": "decomposition"}
# The passes that turn each of the neighbouring dialects into StableHLO.
_LEGALIZATIONS = {
    "mhlo": "hlo-legalize-to-stablehlo",
    "chlo": "func.func(chlo-legalize-to-stablehlo,shape-legalize-to-stablehlo)",
}

_stablehlo.register_stablehlo_passes()
_mlirHlo.register_mhlo_passes()


def new_context() -> Any:
    registry, context = ir.DialectRegistry(), ir.Context()
    _jax_mlir_ext.register_dialects(registry)
    context.append_dialect_registry(registry)
    context.enable_multithreading(False)
    for dialect in (_stablehlo, _chlo, _sdy):
        dialect.register_dialect(context)
    _mlirHlo.register_mhlo_dialect(context)
    with context:
        context.dialects["func"]
        # jaxlib cannot load the dialect of quantised types, but this pass depends on it.
        run_passes(ir.Module.create(ir.Location.unknown()), "vhlo-legalize-to-stablehlo")
    return context


def run_passes(module: Any, pipeline: str) -> None:
    PassManager.parse(f"builtin.module({pipeline})", module.context).run(module.operation)


def body_of(function: Any) -> Any:
    return function.regions[0].blocks[0]


def operations(block: Any) -> Iterator[Any]:
    """Those of the block and of its regions, each before those inside it."""
    for view in block.operations:
        yield (op := view.operation)
        for region in op.regions:
            for inner in region.blocks:
                yield from operations(inner)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, ir.OpResult) and value.owner.operation.name == "stablehlo.tuple":
        for member in value.owner.operands:
            yield from _leaves(member)
    else:
        yield value


def _briefly(messages: list[str]) -> str:
    first = re.sub(r'^(error: )?"-":(\d+):\d+', r"line \2", messages[0]) if messages else ""
    return textwrap.shorten(first[:1000], 300) or "MLIR gives no reason"


@contextmanager
def _killed_after(cpu_seconds: float) -> Iterator[None]:
    """Damaged bytecode can send MLIR into a loop. Windows has only the parent's time limit."""
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_VIRTUAL, cpu_seconds)
    try:
        yield
    finally:
        if sys.platform != "win32":
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def _parse(content: bytes, context: Any) -> Any:
    messages: list[str] = []

    def record(diagnostic: Any) -> bool:
        messages.append(str(diagnostic.message))
        return True

    producer = re.match(rb"(?s)%b.StableHLO_v(\d+\.\d+\.\d+)\0" % _BYTECODE, content)
    handler = context.attach_diagnostic_handler(record)
    try:
        with _killed_after(_PARSING_SECONDS + len(content) / _PARSED_PER_SECOND):
            if producer:
                return _stablehlo.deserialize_portable_artifact(context, content)
            return ir.Module.parse(content.removeprefix(b"\xef\xbb\xbf"), context)
    except ir.MLIRError as error:
        messages[:0] = (line for line in str(error).splitlines() if line.startswith("error"))
    except MemoryError:  # its verifier expands attributes such as `dense<0>` to their declared size
        messages[:0] = ["MLIR's parser runs out of memory on it"]
    except ValueError:  # also if a message is not UTF-8
        pass
    finally:
        handler.detach()
    newest, reason = _stablehlo.get_current_version(), _briefly(messages)
    if producer and _version(written := producer[1].decode()) > _version(newest):
        raise UnsupportedError(
            f"it is StableHLO {written}, and the installed jaxlib reads up to {newest}. "
            "Run `pip install --upgrade jax`."
        )
    support(
        not (content.startswith(_BYTECODE) and b"\0tosa\0" in content),
        "it is TOSA as MLIR bytecode. Print it as text with `tosa-opt`.",
    )
    support(
        not re.search("(?i)is unknown|unregistered|not found for custom op", reason),
        f"it has something that StableHLO {newest} lacks ({reason}). If a newer framework wrote "
        "it, run `pip install --upgrade jax`.",
    )
    raise InvalidModelError(reason)


def _version(text: str) -> list[int]:
    return [int(part) for part in text.split(".")]


class InlinedProgram:
    """`main` has no calls, composites or CHLO, and returns `results`, which hold no tuple.

    `inputs` and `outputs` are names, and `dimensions` those of the sizes that are not fixed.
    """

    def __init__(self, content: bytes):
        is_wrapped = content[1:4] == bytes(3)
        content, self._platform = unwrap(content) if is_wrapped else (content, 0)
        self.context = new_context()
        self.module = _parse(content, self.context)
        try:
            with self.context, ir.Location.unknown():
                self._prepare()
        except ir.MLIRError as error:
            raise InvalidModelError(_briefly(str(error).splitlines()[1:])) from None

    def _prepare(self) -> None:
        self.module.operation.verify()
        for dialect, pipeline in _LEGALIZATIONS.items():
            if any(op.name.startswith(f"{dialect}.") for op in operations(self.module.body)):
                run_passes(self.module, pipeline)
        self.functions = {
            op.attributes["sym_name"].value: op
            for op in (view.operation for view in self.module.body.operations)
            if op.name == "func.func" and len(op.regions[0].blocks) == 1
        }
        self.main = self._entry()
        self._choose_platform()
        self.inputs, self.dimensions = naming.parameters(self.main, self.functions)
        self._sizes: dict[str, int | None] = {}
        self._inline_calls(self.main.attributes["sym_name"].value)
        for op in list(operations(body_of(self.main))):
            members = op.operands[0].owner if op.name == "stablehlo.get_tuple_element" else None
            if members is not None and getattr(members, "name", "") == "stablehlo.tuple":
                op.results[0].replace_all_uses_with(members.operands[op.attributes["index"].value])
        run_passes(self.module, "symbol-dce,cse")
        *_, end = body_of(self.main).operations
        self.results = [leaf for value in end.operands for leaf in _leaves(value)]
        self.outputs = naming.results(self.main, len(self.results), self.inputs)

    def specialize(self, shapes: Sequence[Shape], shown: list[Any], given: Sequence[Any]) -> None:
        """Fix the inputs' shapes, return the values `shown` too, and take `given` as inputs."""
        block = body_of(self.main)
        *_, end = block.operations
        with self.context, ir.Location.unknown():
            end.erase()
            for value in given:
                value.replace_all_uses_with(block.add_argument(value.type, value.location))
            results = [*self.results, *shown]
            ir.Operation.create("func.return", operands=results, ip=ir.InsertionPoint(block))
            for x, shape in zip(block.arguments, shapes, strict=True):
                x.set_type(ir.RankedTensorType.get(shape, x.type.element_type))
            types = ([x.type for x in side] for side in (block.arguments, results))
            self.main.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(*types))
            self.main.attributes["sym_name"] = ir.StringAttr.get("main")
            for name in {"arg_attrs", "res_attrs"} & {*self.main.attributes}:
                del self.main.attributes[name]

    def _entry(self) -> Any:
        public = [
            function
            for function in self.functions.values()
            if naming.text_of(function.attributes, "sym_visibility") in ("", "public")
        ]
        require("main" in self.functions or len(public) == 1, "it has no function called main")
        main = self.functions["main"] if "main" in self.functions else public[0]
        main.attributes["sym_visibility"] = ir.StringAttr.get("public")
        return main

    def _choose_platform(self) -> None:
        """A function that was exported for several platforms takes the number of one first."""
        block, attributes = body_of(self.main), self.main.attributes
        if naming.global_constant(self.main, 0) != "_platform_index":
            return
        index = block.arguments[0]
        number = ir.IntegerAttr.get(index.type.element_type, self._platform)
        value = {"value": ir.DenseElementsAttr.get_splat(index.type, number)}
        start = ir.InsertionPoint.at_block_begin(block)
        known = ir.Operation.create("stablehlo.constant", [index.type], None, value, ip=start)
        index.replace_all_uses_with(known.results[0])
        block.erase_argument(0)
        declared = attributes["function_type"].value
        remaining = ir.FunctionType.get(declared.inputs[1:], declared.results)
        attributes["function_type"] = ir.TypeAttr.get(remaining)
        attributes["arg_attrs"] = ir.ArrayAttr.get(list(attributes["arg_attrs"])[1:])

    def _inline_calls(self, name: str) -> int:
        """Returns how many operations the function then has. jaxlib's own inliner skips calls."""
        support(name in self.functions, f"it calls {name!r}, which has no body of one block.")
        if name in self._sizes:
            size = self._sizes[name]
            support(size is not None, f"the function {name!r} calls itself.")
            return size or 0
        self._sizes[name] = None
        found = list(operations(body_of(self.functions[name])))
        for op in found:
            for symbol in naming.attribute(op.attributes, "called_computations") or ():
                self._inline_calls(symbol.value)
        calls = [
            (op, op.attributes[_CALLEES[op.name]].value) for op in found if op.name in _CALLEES
        ]
        size = len(found) + sum(self._inline_calls(callee) for _, callee in calls)
        support(size <= MAX_OPERATIONS, f"its calls make over {MAX_OPERATIONS:,} operations.")
        for call, callee in calls:
            _inline(call, self.functions[callee])
        self._sizes[name] = size
        return size


def _inline(call: Any, function: Any) -> None:
    copy = function.clone(ir.InsertionPoint(function))
    block = body_of(copy)
    for op in operations(block):
        op.location = ir.Location.callsite(op.location, [call.location])
    for parameter, operand in zip(block.arguments, call.operands):
        parameter.replace_all_uses_with(operand)
    *inner, end = block.operations
    for op in inner:
        op.move_before(call)
    for result, value in zip(call.results, end.operands):
        result.replace_all_uses_with(value)
    copy.erase()
    call.erase()
