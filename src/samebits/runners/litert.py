"""LiteRT, with any of its three sets of kernels, and TFLite Micro."""

from __future__ import annotations

import os
import tempfile
from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Literal

from samebits.content import Content, Mapped, path_of
from samebits.formats.tflite.surgery import output_indices, tensor_names, with_outputs
from samebits.formats.tflite.unwritten import detections_in
from samebits.ir import Array
from samebits.runners.runtime import Runtime, import_runtime

Kernels = Literal["xnnpack", "optimized", "reference"]
_RESOLVERS = {
    "xnnpack": "AUTO",
    "optimized": "BUILTIN_WITHOUT_DEFAULT_DELEGATES",
    "reference": "BUILTIN_REF",
}
_MICRO_ARENA = 256 << 20  # bytes; pages that are never touched take no memory


@contextmanager
def _without_banner() -> Iterator[None]:
    """LiteRT announces XNNPACK on the process's standard error, and has no switch for that."""
    with tempfile.TemporaryFile() as log:
        original = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original, 2)
            os.close(original)
            log.seek(0)
            os.write(2, b"".join(line for line in log if not line.startswith(b"INFO: ")))


class _Interpreter(Runtime):
    """`model` has the watched tensors as further outputs.

    The interpreter's own way to keep every tensor would switch XNNPACK off.
    """

    def __init__(self, model: Content, watch: Collection[str]):
        names, wanted = tensor_names(model) if watch else [], set(watch)
        self._watched = {name: index for index, name in enumerate(names) if name in wanted}
        self._outputs = output_indices(model)
        self._exposed = self._outputs + sorted({*self._watched.values()} - {*self._outputs})
        self._last: dict[int, Array] = {}
        self.model = with_outputs(model, self._exposed) if watch else model
        self._detections = list(detections_in(model))

    @abstractmethod
    def _invoke(self, inputs: list[Array]) -> list[Array]:
        """A copy of each output of `model`."""

    def run(self, inputs: Mapping[str, Array]) -> list[Array]:
        self._last = dict(zip(self._exposed, self._invoke(list(inputs.values()))))
        for detections in self._detections:
            detections.blank(self._last)
        return [self._last[index] for index in self._outputs]

    def watched(self) -> dict[str, Array]:
        return {name: self._last[index] for name, index in self._watched.items()}


class LiteRt(_Interpreter):
    def __init__(
        self,
        model: Content,
        threads: int = 1,
        kernels: Kernels = "xnnpack",
        watch: Collection[str] = (),
    ):
        litert = import_runtime("ai_edge_litert.interpreter")
        super().__init__(model, watch)
        path = path_of(self.model.file) if isinstance(self.model, Mapped) else None
        with _without_banner() if kernels == "xnnpack" else nullcontext():
            self.interpreter = litert.Interpreter(
                model_path=path and str(path),
                model_content=None if path else self.model[:],
                num_threads=threads,
                experimental_op_resolver_type=litert.OpResolverType[_RESOLVERS[kernels]],
            )
            self.interpreter.allocate_tensors()
        self._shapes = {x["index"]: tuple(x["shape"]) for x in self.interpreter.get_input_details()}

    def _invoke(self, inputs: list[Array]) -> list[Array]:
        interpreter = self.interpreter
        if [x.shape for x in inputs] != list(self._shapes.values()):
            self._shapes = {index: x.shape for index, x in zip(self._shapes, inputs)}
            for index, shape in self._shapes.items():
                interpreter.resize_tensor_input(index, shape)
            interpreter.allocate_tensors()
        for index, x in zip(self._shapes, inputs):
            interpreter.set_tensor(index, x)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in self._exposed]


class SignatureCalls(Runtime):
    """Each run calls the next of `keys`. Its inputs are by key, and so is what is `watched`."""

    def __init__(self, model: Content, kernels: Kernels, keys: Iterable[str]):
        self._interpreter, self._keys = LiteRt(model, kernels=kernels).interpreter, iter(keys)
        self._last: dict[str, Array] = {}

    def run(self, inputs: Mapping[str, Array]) -> list[Array]:
        self._last = self._interpreter.get_signature_runner(next(self._keys))(**inputs)
        return []

    def watched(self) -> dict[str, Array]:
        return self._last


class Micro(_Interpreter):
    def __init__(self, model: Content, watch: Collection[str] = ()):
        micro = import_runtime("tflite_micro.python.tflite_micro.runtime")
        super().__init__(model, watch)
        self.interpreter = micro.Interpreter.from_bytes(self.model[:], arena_size=_MICRO_ARENA)

    def _invoke(self, inputs: list[Array]) -> list[Array]:
        for position, x in enumerate(inputs):
            self.interpreter.set_input(x.copy(order="C"), position)
        self.interpreter.invoke()
        return [self.interpreter.get_output(at).copy() for at in range(len(self._exposed))]
