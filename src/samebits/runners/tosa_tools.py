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

from samebits import formats
from samebits.content import Content
from samebits.errors import BackendError
from samebits.files import write_file
from samebits.formats.tosa import flatbuffer
from samebits.formats.tosa.module import TosaTensor
from samebits.formats.tosa.reader import TosaModel
from samebits.ir import Array
from samebits.runners.runtime import Job, Runtime, how_to_install

_VERDICTS = {1: "found a result that TOSA leaves unpredictable", 2: "refused the graph"}


def is_installed() -> bool:
    return importlib.util.find_spec("tosa_tools") is not None


def tool(name: str) -> Path:
    package = importlib.util.find_spec("tosa_tools")
    if package is None or not package.submodule_search_locations:
        raise BackendError(f"tosa-tools is not installed. {how_to_install('tosa_tools')}")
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
    found, dtype = np.load(path), like.declared_type.dtype.numpy
    is_raw = found.dtype.kind == "V"  # NumPy's format has no bfloat16
    return np.reshape(found.view(dtype) if is_raw else found.astype(dtype), like.shape)


class ReferenceModel(Runtime):
    """Arm's program exits after each run, so variables are kept in files between runs."""

    def __init__(self, job: Job):
        self._scratch = tempfile.TemporaryDirectory(prefix="samebits-")
        self._folder = Path(self._scratch.name)
        model = formats.parse(job.content, job.path)
        assert isinstance(model, TosaModel)
        self._module = module = model.module
        wanted = set(job.watch)
        computed = (y for op in module.main.operators if op.inputs for y in op.outputs)
        self._watched = [y for y in computed if y.name in wanted and y not in module.variables]
        self._results = list(dict.fromkeys([*module.main.outputs, *self._watched]))
        self._last: dict[TosaTensor, Array] = {}
        exposed = replace(module, main=replace(module.main, outputs=self._results))
        # It needs a variable and its tensor to have one name, which only our writer ensures.
        is_changed = module.variables or self._results != module.main.outputs
        is_text = job.content[4:8] != flatbuffer.IDENTIFIER
        content = flatbuffer.encode(exposed) if is_changed or is_text else job.content
        write_file(self._folder / "model.tosa", content)
        for number, variable in enumerate(module.variables):
            np.save(self._folder / f"variable{number}.npy", variable.initial)

    def run(self, inputs: Mapping[str, Array]) -> list[Array]:
        main, folder = self._module.main, self._folder
        description: dict[str, object] = {"tosa_file": "model.tosa"}
        roles = {"ifm": main.inputs, "ofm": self._results, "variable": self._module.variables}
        for role, tensors in roles.items():
            description[f"{role}_name"] = [tensor.name for tensor in tensors]
            description[f"{role}_file"] = [f"{role}{number}.npy" for number in range(len(tensors))]
        (folder / "desc.json").write_text(json.dumps(description))
        for number, (tensor, x) in enumerate(zip(main.inputs, inputs.values())):
            stored = x.view(tensor.type.dtype.numpy) if tensor.is_unsigned else x
            np.save(folder / f"ifm{number}.npy", stored.copy(order="C"))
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
