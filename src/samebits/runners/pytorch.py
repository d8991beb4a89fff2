"""PyTorch on the CPU, one operator at a time.

`torch.export.load` would unpickle parts of the file, and run Python that is built from its text.
This calls PyTorch's operators itself, with the arguments as the file has them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

import samebits.formats.pytorch.operators  # noqa: F401  (fills the registry)
from samebits.errors import UnsupportedError
from samebits.formats.pytorch import expressions
from samebits.formats.pytorch.constraints import check_sizes
from samebits.formats.pytorch.interpreter import ANNOTATIONS, ASSERTIONS, scalar_function
from samebits.formats.pytorch.program import (
    AtenBlock,
    AtenCall,
    AtenProgram,
    Enumerated,
    Opaque,
    Reference,
    number_type,
)
from samebits.formats.pytorch.registry import find_reader
from samebits.ir import Array
from samebits.ir.types import numpy_type
from samebits.runners.runtime import Job, Runtime, import_runtime


class PyTorch(Runtime):
    def __init__(self, job: Job):
        self._torch = torch = import_runtime("torch")
        torch.set_num_threads(job.threads)
        self._program = program = AtenProgram(job.content, "the model")
        self._operators = {
            call: self._operator(call)
            for call in program.main.all_calls()
            if call.operator not in ANNOTATIONS
        }
        self._weights = {
            name: self._tensor(program.archive.weight(key))
            for name, key in program.weights.items()
            if name in program.used
        }
        self._watch, self._last = set(job.watch), dict[str, Array]()

    def _operator(self, call: AtenCall) -> Callable[..., Any]:
        """A file names what it calls, and some of PyTorch's operators read or write files."""
        if function := scalar_function(call):
            return partial(expressions.apply, function)
        if call.operator == "higher_order.cond":
            return lambda condition, then, otherwise, xs: (then if condition else otherwise)(*xs)
        if call.operator == "higher_order.while_loop":
            return _while_loop
        library, _, name = call.operator.partition(".")
        if library == "quantized_decomposed":
            import_runtime("torch.ao.quantization.fx._decomposed")
        qualified = f"{library}::{name}.{call.overload}".removesuffix(".default")
        is_plain = library == "aten" and name[:1] != "_" and not _has_text(call)
        is_allowed = is_plain or call.operator in ASSERTIONS or find_reader(call)
        # That leaves out TorchScript's built-in functions, and Python's attributes.
        if not (is_allowed and self._torch._C._dispatch_has_kernel(qualified)):
            raise UnsupportedError(f"samebits does not let PyTorch call {call.operator}")
        overloads = getattr(getattr(self._torch.ops, library), name)
        operator: Callable[..., Any] = getattr(overloads, call.overload)
        return operator

    def _tensor(self, array: Array) -> Any:
        """A copy, since the program may write to it. PyTorch takes only NumPy's own types."""
        raw = np.array(array, order="K").view(f"i{array.itemsize}")
        return self._torch.from_numpy(raw).view(getattr(self._torch, array.dtype.name))

    def _array(self, tensor: Any) -> Array:
        dtype = numpy_type(str(tensor.dtype).removeprefix("torch."))
        raw = tensor.view(getattr(self._torch, f"int{8 * dtype.itemsize}"))
        return np.array(raw.numpy(), order="C").view(dtype)

    def run(self, inputs: Mapping[str, Array]) -> list[Array]:
        program, self._last = self._program, {}
        values, sizes = dict(self._weights), dict[Any, Any]()
        for path, x in program.inputs.items():
            given = np.asarray(inputs[x.name])
            values[x.name] = self._tensor(given) if x.is_tensor else given.item()
            sizes[path] = given.shape if x.is_tensor else given.item()
        check_sizes(program, sizes)
        with self._torch.no_grad():
            results = self._run(program.main, values, inputs)
        return [
            self._array(y) if self._torch.is_tensor(y) else np.array(y, number_type(declared))
            for y, declared in zip(results, program.main.results)
        ]

    def watched(self) -> dict[str, Array]:
        return self._last

    def _run(
        self, block: AtenBlock, values: dict[str, Any], given: Mapping[str, Array]
    ) -> list[Any]:
        last_uses = {x: call for call in block.calls for x in call.operands}
        for call in (call for call in block.calls if call in self._operators):
            arguments = [(name, self._argument(x, values)) for name, x in call.arguments]
            if call.overload:
                found = self._operators[call](**dict(arguments))
            else:
                found = self._operators[call](*(x for _, x in arguments))
            for y, result in zip(call.results, found if isinstance(found, Sequence) else [found]):
                if y:
                    values[y.name] = self._observed(y, result, given)
            for x in call.operands:
                if last_uses[x] is call and x not in block.results:
                    values.pop(x.name, None)
        return [self._argument(y, values) for y in block.results]

    def _observed(self, y: Reference, result: Any, given: Mapping[str, Array]) -> Any:
        if not y.is_tensor or y.name not in self._watch:
            return result
        self._last[y.name] = self._array(result)
        if y.name in given:
            replacement = self._tensor(given[y.name]).reshape(result.shape)
            # Its views must see the new values too, but a broadcast tensor cannot be written.
            return replacement if 0 in result.stride() else result.copy_(replacement)
        return result

    def _argument(self, x: Any, values: Mapping[str, Any]) -> Any:
        match x:
            case Reference(name):
                return values[name]
            case Enumerated(name):
                return self._torch.device(name) if name == "cpu" else getattr(self._torch, name)
            case Opaque(kind):
                raise UnsupportedError(f"samebits does not load an argument of the kind {kind}")
            case AtenBlock(parameters):
                names = [parameter.name for parameter in parameters]
                return lambda *operands: self._run(x, dict(zip(names, operands)), {})
            case list():
                return [self._argument(item, values) for item in x]
        return x


def _has_text(call: AtenCall) -> bool:
    return any(isinstance(x, str) for _, x in call.arguments)


def _while_loop(condition: Any, body: Any, carried: Sequence[Any], captured: Sequence[Any]) -> Any:
    while condition(*carried, *captured)[0]:
        carried = body(*carried, *captured)
    return carried
