"""The programs in Arm's tosa-tools, and its reference model as a runner."""

from __future__ import annotations

import importlib.util
import json
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from samebits.content import Content
from samebits.errors import BackendError
from samebits.files import write_file
from samebits.formats.tosa import flatbuffer
from samebits.formats.tosa.module import TosaTensor
from samebits.ir import Array
from samebits.runners.runtime import Job, Runtime

INSTALL = "pip install --no-deps tosa-tools"
_VERDICTS = {1: "found a result that TOSA leaves unpredictable", 2: "refused the graph"}


def is_installed() -> bool:
    return importlib.util.find_spec("tosa_tools") is not None


def tool(name: str) -> Path:
    package = importlib.util.find_spec("tosa_tools")
    if package is None or not package.submodule_search_locations:
        raise BackendError(f"tosa-tools is not installed. Run `{INSTALL}`.")
    return Path(package.submodule_search_locations[0], "bin", name)


def _call(name: str, *arguments: str, content: bytes = b"") -> bytes:
    # With a debugger on its PATH, the reference model starts it for every error.
    done = subprocess.run(
        [tool(name), *arguments], input=content, capture_output=True, check=False, env={"PATH": ""}
    )
    if done.returncode:
        lines = done.stderr.decode(errors="replace").splitlines()
        reasons = [
            line[:300] for line in lines if line.strip() and "WARNING: Different" not in line
        ]
        verdict = _VERDICTS.get(done.returncode) if name == "tosa_reference_model" else None
        raise BackendError(f"{name} {verdict or 'failed'}: {' '.join(reasons[:2])}")
    return done.stdout


def serialize(mlir: Content) -> bytes:
    """MLIR text as a `.tosa` file."""
    return _call(
        "tosa-translate", "--serialize", "--retain-graph-input-output-names", content=mlir[:]
    )


def _load(path: Path, like: TosaTensor) -> Array:
    found, dtype = np.load(path), like.type.dtype.numpy
    is_raw = found.dtype.kind == "V"  # NumPy's format has no bfloat16
    return np.reshape(found.view(dtype) if is_raw else found.astype(dtype), like.shape)


class ReferenceModel(Runtime):
    """Arm's program exits after each run, so variables are kept in files between runs."""

    def __init__(self, job: Job):
        self._scratch = tempfile.TemporaryDirectory(prefix="samebits-")
        self._folder = Path(self._scratch.name)
        self._module = module = flatbuffer.decode(job.content, str(job.path or "the model"))
        wanted = set(job.watch)
        computed = (y for op in module.main.operators if op.inputs for y in op.outputs)
        self._watched = [y for y in computed if y.name in wanted and y not in module.variables]
        self._results = list(dict.fromkeys([*module.main.outputs, *self._watched]))
        self._last: dict[TosaTensor, Array] = {}
        exposed = replace(module, main=replace(module.main, outputs=self._results))
        # It needs a variable and its tensor to have one name, which only our writer ensures.
        is_changed = module.variables or self._results != module.main.outputs
        content = flatbuffer.encode(exposed) if is_changed else job.content
        write_file(self._folder / "model.tosa", content)
        for number, variable in enumerate(module.variables):
            zeros = np.zeros(variable.shape, variable.type.dtype.numpy)
            np.save(
                self._folder / f"variable{number}.npy",
                zeros if variable.data is None else variable.data,
            )

    def run(self, inputs: Mapping[str, Array]) -> list[Array]:
        main, folder = self._module.main, self._folder
        description: dict[str, object] = {"tosa_file": "model.tosa"}
        roles = {"ifm": main.inputs, "ofm": self._results, "variable": self._module.variables}
        for role, tensors in roles.items():
            description[f"{role}_name"] = [tensor.name for tensor in tensors]
            description[f"{role}_file"] = [f"{role}{number}.npy" for number in range(len(tensors))]
        (folder / "desc.json").write_text(json.dumps(description))
        for number, x in enumerate(inputs.values()):
            np.save(folder / f"ifm{number}.npy", x.copy(order="C"))
        _call(
            "tosa_reference_model",
            f"--test_desc={folder / 'desc.json'}",
            "--tosa_level=NONE",
            f"--initialize_variable_tensor_from_numpy={bool(self._module.variables):d}",
        )
        self._last = {
            y: _load(folder / f"ofm{number}.npy", y) for number, y in enumerate(self._results)
        }
        return [self._last[y] for y in dict.fromkeys(main.outputs)]

    def watched(self) -> dict[str, Array]:
        return {y.name: self._last[y] for y in self._watched}
