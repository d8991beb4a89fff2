"""StableHLO in XLA, as JAX compiles it for the CPU."""

from __future__ import annotations

import io
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from samebits.errors import support
from samebits.ir import Array, Shape
from samebits.runners.runtime import Job, Runtime, import_runtime

# These reach beyond the function's own operands, as does any custom call that is not listed.
_TALK_TO_THE_HOST = ("infeed", "outfeed", "recv", "send")
_WITHOUT_QUANTIZATION = (
    "func.func(stablehlo-legalize-quantized-op-to-qdq,stablehlo-legalize-quant-to-math,"
    "chlo-legalize-to-stablehlo,shape-legalize-to-stablehlo)"
)


class Xla(Runtime):
    """Compiles for each new set of shapes. A watched tensor may also be given, as an input."""

    def __init__(self, job: Job):
        os.environ["JAX_PLATFORMS"] = "cpu"
        self._jax = import_runtime("jax")
        self._jax.config.update("jax_enable_x64", True)  # or it would narrow the inputs
        from samebits.formats.stablehlo.program import InlinedProgram

        self._inputs = InlinedProgram(job.content[:]).inputs
        self._job, self._executables = job, dict[object, tuple[Any, list[str]]]()
        self._last: dict[str, Array] = {}

    def run(self, inputs: Mapping[str, Array]) -> list[Array]:
        own = {name: inputs[name] for name in self._inputs}
        outputs = self._run(own, {})
        if len(own) < len(inputs):  # they come flat, and the first run has shown their shapes
            given = (name for name in self._last if name in inputs)
            outputs = self._run(own, {x: inputs[x].reshape(self._last[x].shape) for x in given})
        return outputs

    def watched(self) -> dict[str, Array]:
        return self._last

    def _run(self, own: Mapping[str, Array], given: Mapping[str, Array]) -> list[Array]:
        arrays = [*own.values(), *given.values()]
        shapes = tuple(np.shape(x) for x in arrays)
        if (key := (shapes, *given)) not in self._executables:
            self._executables[key] = self._compile(shapes, list(given))
        executable, names = self._executables[key]
        results = list(map(np.array, executable.execute(list(map(self._jax.device_put, arrays)))))
        count = len(results) - len(names)
        self._last = dict(zip(names, results[count:]))
        return results[:count]

    def _compile(self, shapes: Sequence[Shape], given: Sequence[str]) -> tuple[Any, list[str]]:
        from jaxlib import _jax

        from samebits.formats.stablehlo.extraction import Extraction
        from samebits.formats.stablehlo.module import CUSTOM_CALLS
        from samebits.formats.stablehlo.program import InlinedProgram, run_passes

        program = InlinedProgram(self._job.content[:])
        extraction = Extraction(program)
        for op in extraction.module.main.walk():
            is_call = op.kind.startswith("@") and op.kind[1:] not in CUSTOM_CALLS
            is_foreign = "." in op.kind and not op.kind.startswith(("@", "sdy."))
            support(
                not (is_call or is_foreign or op.kind in _TALK_TO_THE_HOST),
                f"{op.title} at {op.name!r} may run code on the host, which samebits never allows",
            )
        top = {y for op in extraction.module.main.operations for y in op.results}
        wanted = set(self._job.watch)
        values = {
            y.name: x for x, y in extraction.variables.items() if y in top and y.name in wanted
        }
        program.specialize(shapes, list(values.values()), [values[name] for name in given])
        if any(y.uniform for y in extraction.variables.values()):
            run_passes(program.module, _WITHOUT_QUANTIZATION)
        program.module.operation.write_bytecode(file := io.BytesIO())
        refined = _jax.mlir.refine_polymorphic_shapes(file.getvalue(), True, True, True)
        device = self._jax.devices()[0]
        options = _jax.CompileOptions()
        options.executable_build_options.use_shardy_partitioner = True
        return device.client.compile_and_load(refined, [device], options), list(values)
