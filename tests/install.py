"""Installs samebits into a new environment outside the checkout, and uses it as a user would.

The environment holds only what pyproject.toml declares, so an undeclared dependency fails here.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
_PIP = sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"
_IMPORT_ALL = """
import importlib, pkgutil, samebits
for module in pkgutil.walk_packages(samebits.__path__, "samebits."):
    try:
        if module.name != "samebits.__main__":
            importlib.import_module(module.name)
    except ModuleNotFoundError as missing:  # StableHLO's parser runs in a child, with the extra
        assert missing.name == "jaxlib" and ".stablehlo." in module.name, missing
print(*samebits.__path__)
"""
_SAMPLES = """
import numpy, samebits
(x,) = samebits.Session("keywords.onnx", backend="reference").inputs
numpy.savez("samples.npz", **{x.name: numpy.ones([2, *x.shape[1:]], x.dtype)})
"""
_SELF_TEST = """
import ctypes, sys
library, net = ctypes.CDLL(sys.argv[1]), ctypes.c_void_p()
library.samebits_model_at.restype = ctypes.c_void_p
model = ctypes.c_void_p(library.samebits_model_at(0))
sys.exit(library.samebits_create(model, None, ctypes.byref(net)) or library.samebits_self_test(net))
"""
_STABLEHLO = """func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = stablehlo.add %x, %x : tensor<4xf32>
  return %y : tensor<4xf32>
}"""
_EXPORT = """
import torch
torch.export.save(torch.export.export(torch.nn.Linear(4, 3), (torch.ones(2, 4),)), "linear.pt2")
"""
_ON_A_CLUSTER = """
import distributed, samebits
options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
with distributed.LocalCluster(n_workers=1, processes=False, **options) as cluster:
    report = samebits.evaluate("keywords.onnx", "samples.npz", scheduler=cluster.scheduler_address)
assert report.samples == 2
"""
_NEEDS_EXTRA = {
    "jax": "run double.mlir",
    "micro": "diff keywords.tflite @micro",
    "cluster": "eval keywords.onnx --data samples.npz --scheduler inproc://absent",
}


class Environment:
    def __init__(self, python, folder):
        self.folder = folder
        self.scripts = folder / "venv" / ("Scripts" if os.name == "nt" else "bin")
        self.python = self.scripts / ("python.exe" if os.name == "nt" else "python")
        self.variables = {k: v for k, v in os.environ.items() if not k.startswith("PYTHON")}
        self.variables["SAMEBITS_CACHE"] = str(folder / "cache")
        self.run(python, "-m", "venv", "--without-pip", "venv")

    def run(self, *command, status=0):
        done = subprocess.run(
            command, cwd=self.folder, env=self.variables, capture_output=True, encoding="utf-8"
        )
        assert done.returncode == status, f"{command}:\n{done.stdout}{done.stderr}"
        return done.stderr if status else done.stdout

    def samebits(self, line, status=0):
        print(f"samebits {line}", flush=True)
        return self.run(self.scripts / "samebits", *line.split(), status=status)

    def install(self, source, versions):
        project = f"git+{ROOT.as_uri()}"
        if source == "wheel":
            self.run(*_PIP, "wheel", "--no-deps", "--wheel-dir", "dist", ROOT)
            (project,) = self.folder.glob("dist/*.whl")
        pins = {"tested": ["-c", ROOT / "requirements/base.txt"], "oldest": lower_bounds()}
        options = "--python", self.python, "install", "--no-compile", *pins.get(versions, [])
        self.run(*_PIP, *options, project)


def declared():
    return tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]


def lower_bounds():
    return [re.sub(r">=([^,]+).*", r"==\1", line) for line in declared()["dependencies"]]


def files_in(package):
    paths = (path.relative_to(package) for path in package.rglob("*") if path.is_file())
    return {path for path in paths if "__pycache__" not in path.parts}


def check_contents(user):
    installed = Path(user.run(user.python, "-c", _IMPORT_ALL).strip())
    assert installed.resolve().is_relative_to(user.folder.resolve())
    assert (installed / "py.typed").exists()
    assert not (missing := files_in(ROOT / "src/samebits") - files_in(installed)), missing
    (record,) = installed.parent.glob("samebits-*.dist-info")
    assert user.samebits("--version").strip() == record.stem.replace("-", " ")


def check_commands(user):
    user.samebits("--help")
    user.samebits("demo -o .")
    user.samebits("diff keywords.onnx keywords.tflite --html page.html")
    user.samebits("compile keywords.tflite -o library")
    files = json.loads((user.folder / "library/samebits.json").read_bytes())["files"]
    (library,) = (path for path in files if path.endswith((".so", ".dylib", ".dll")))
    user.run(user.python, "-c", _SELF_TEST, user.folder / "library" / library)


def check_missing_extras(user):
    user.run(user.python, "-c", _SAMPLES)
    (user.folder / "double.mlir").write_text(_STABLEHLO)
    for extra, line in _NEEDS_EXTRA.items():
        said = user.samebits(line, status=2)
        assert re.search(rf"pip install .samebits\[{extra}\]", said), said


def check_extras(user):
    """Installs them as the messages say, and uses each."""
    from tests.support.decoders import write_decoder

    write_decoder(user.folder / "decoder")
    assert "samebits[text]" in user.samebits("generate decoder --prompt a", status=2)
    extras = ",".join(declared()["optional-dependencies"])
    user.run(*_PIP, "--python", user.python, "install", "--no-compile", f"samebits[{extras}]")
    user.samebits("generate decoder --prompt a --max-tokens 3")
    user.samebits("diff double.mlir@jax @cpu")
    user.samebits("diff keywords.tflite@micro @litert-ref")
    user.run(user.python, "-c", _EXPORT)
    user.samebits("diff linear.pt2@torch @cpu")
    user.run(user.python, "-c", _ON_A_CLUSTER)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", choices=["wheel", "git"], help="git installs the last commit")
    parser.add_argument("--versions", choices=["tested", "oldest", "newest"], default="tested")
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--extras", action="store_true", help="then add them all, which is slow")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="samebits install é-") as folder:
        user = Environment(options.python, Path(folder))
        user.install(options.source, options.versions)
        check_contents(user)
        check_commands(user)
        check_missing_extras(user)
        if options.extras:
            check_extras(user)
    print(f"samebits works from {options.source}, with the {options.versions} dependencies")


if __name__ == "__main__":
    main()
