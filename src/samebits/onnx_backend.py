"""The `onnx.backend.base` interface, for ONNX's own test runner. It never falls back.

The device "CPU" is the `cpu` back end. Keywords go to `Session`: `prepare(model, backend="gpu")`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from samebits.errors import InputError
from samebits.formats.onnx.reader import OPSETS
from samebits.ir import Array
from samebits.session import Session

_SESSION_KEYWORDS = ("backend", "threads", "numerics", "floats", "shapes", "constants", "seed")


class PreparedModel(base.BackendRep):
    def __init__(self, session: Session, outputs: Sequence[str]):
        self.session, self._outputs = session, outputs

    def run(self, inputs: Any, **_: Any) -> tuple[Array, ...]:
        """`inputs` is a dict, a list in the model's order, or the one array."""
        if not isinstance(inputs, Mapping):
            arrays = [inputs] if isinstance(inputs, np.ndarray | np.generic) else list(inputs)
            names = [info.name for info in self.session.inputs]
            if len(arrays) != len(names):
                raise InputError(f"{len(arrays)} inputs were given. Pass one for each of {names}.")
            inputs = dict(zip(names, arrays))
        results = self.session.run(inputs)
        outputs = base.namedtupledict("Outputs", self._outputs)
        return outputs(*(results[name] for name in self._outputs))


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> PreparedModel:
        """The test runner passes its tolerances among the `options`, so others are ignored."""
        if not cls.supports_device(device):
            raise InputError(f"there is no device {device!r}. Use 'CPU'.")
        session = Session(model, **{k: v for k, v in options.items() if k in _SESSION_KEYWORDS})
        return PreparedModel(session, [output.name for output in model.graph.output])

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **options: Any,
    ) -> tuple[Array, ...]:
        given = inputs if isinstance(inputs, Mapping) else zip(filter(None, node.input), inputs)
        arrays = {name: np.asarray(x) for name, x in dict(given).items()}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = options.get("opset_version", min(onnx.defs.onnx_opset_version(), OPSETS[-1]))
        imports = [helper.make_opsetid(*entry) for entry in {node.domain: 1, "": opset}.items()]
        graph = helper.make_graph([node], "node", declared, results)
        return cls.run_model(
            helper.make_model(graph, opset_imports=imports), arrays, device, **options
        )


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
