"""Generating the official tests. The seed only picks among them.

Some internals of tosa-tools are hooked, so its version is pinned. The suite has nothing for the
variable operators, so those tests are written here.
"""

import contextlib
import functools
import gc
import io
import json
import random
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from unittest import mock

import numpy as np
from tosa_tools import tosa_serializer as ts
from tosa_tools.conformance import model_files
from tosa_tools.conformance import tosa_verif_conformance_generator as official
from tosa_tools.generator import tosa_verif_build_tests as builder
from tosa_tools.generator.tosa_test_gen import TosaTestGen
from tosa_tools.generator.tosa_test_select import TosaTestSelect

from tests.conformance.judge import DTYPES, describe, write_expected

CONFIG_FILE = official.SCRIPT_PATH / "cts-config_v1.0.json"
CONFIG = {op: v for op, v in json.loads(CONFIG_FILE.read_text()).items() if op != "$comment"}
EXTENSIONS = ["int16", "int4", "doubleround", "controlflow", "fft", "variable"]
REQUIREMENTS = ("profiles_supported", "extensions_required")

_find_tosa_file = functools.cache(model_files.find_tosa_file)
_get_argument = TosaTestSelect.getArg
_printed_arrays = {}


def _get_argument_quickly(test, name):
    """NumPy prints slowly, and the selection asks for the same few arrays again and again."""
    value = test.testArgs.argsDict.get(name)
    if not isinstance(value, np.ndarray):
        return _get_argument(test, name)
    if (key := (value.dtype, value.shape, value.tobytes())) not in _printed_arrays:
        _printed_arrays[key] = _get_argument(test, name)
    return _printed_arrays[key]


@contextlib.contextmanager
def _without_garbage_collection():
    """The candidates for CONV2D are millions of objects, which it would scan again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@_without_garbage_collection()
def official_tests(root: Path, op: str, first_runs_only: bool):
    """The official tests of `op` as (generator, arguments), none of them written yet.

    The valid tests of a profile or extension come from several runs of the generator.
    """
    found, groups = [], set()

    def in_process(_cwd: Path, command: list[str]) -> tuple[list[str], int, str, str]:
        if first_runs_only and "positive" in command:
            if (group := command[command.index("-o") + 1]) in groups:
                return command, 0, "", ""
            groups.add(group)
        argv = [word for word in command[1:] if word != "--list-tests"]
        return command, builder.main([*argv, "-o", str(root)]), "", ""

    with (
        tempfile.TemporaryDirectory() as tmp,
        contextlib.redirect_stdout(io.StringIO()),
        mock.patch.object(official, "_get_config", lambda *_: (CONFIG_FILE, CONFIG)),  # slow check
        mock.patch.object(model_files, "find_tosa_file", _find_tosa_file),
        mock.patch.object(TosaTestSelect, "getArg", _get_argument_quickly),
        mock.patch.object(official, "_run_sh_command_mp", in_process),
        mock.patch.object(TosaTestGen, "serializeTest", lambda g, a: found.append((g, a))),
        mock.patch.object(sys, "argv", ["", "--tosa-version=1.0.2", "-j1", "--op", op]),
    ):
        sys.argv += [f"--list-tests-to-file={tmp}/list", "--extension"]
        sys.argv += [f"tosa-ext-{name}" for name in EXTENSIONS]
        if official.main() or not found:
            raise RuntimeError(f"no official tests for {op}")
    return found


def write_variable_test(root: Path, kind: str, seed: int) -> Path:
    """Read a variable's initial value, overwrite it with the input, read it again."""
    path, shape, dtype = root / "variable" / f"variable_3x5_{kind}", [3, 5], getattr(ts.DType, kind)
    path.mkdir(parents=True, exist_ok=True)
    first, second = np.random.default_rng(seed).uniform(-99, 99, [2, *shape]).astype(DTYPES[kind])
    graph = ts.TosaSerializer(str(path), ts.ConstMode.EMBED, 1, 0, 2, False)
    block = graph.currRegion.currBasicBlock
    block.addTensor("state", shape, dtype, first, variable=True, variable_name="state")
    graph.addPlaceholder(shape, dtype, second, "input-0")
    names = [graph.addOutput(shape, dtype, f"result-{i}").name for i in range(2)]
    for source, target in [("state", names[0]), ("input-0", "state"), ("state", names[1])]:
        attribute = ts.TosaSerializerAttribute()
        getattr(attribute, f"Variable{'Read' if source == 'state' else 'Write'}Attribute")()
        graph.addOperator(ts.Op.IDENTITY, [source], [target], attribute)  # the model's encoding
    (path / "test.tosa").write_bytes(graph.serialize())
    rules = {name: {"mode": "EXACT", "data_type": kind, "shape": shape} for name in names}
    desc = json.loads(graph.writeJson("test.tosa")) | {"version": "1.2"}
    desc["meta"] = {"compliance": {"version": "1.2", "tensors": rules}}
    desc["test_requirements"] = {"bounds_file_required": False}
    (path / "desc.json").write_text(json.dumps(desc, indent=1))
    return path


def generate(root: Path, seed: int, per_op: int, ops: list[str] | None) -> None:
    """Write `per_op` tests (0: all) for each operator, profile or extension, valid and ERROR_IF."""
    official.logger.addFilter(lambda record: record.levelname != "WARNING")
    known = [op for op, entry in CONFIG.items() if entry.get("from_version", "1.0") < "1.1"]
    for op in ops or [*known, "variable"]:
        groups = defaultdict(dict)
        # Listing every test of the convolutions takes a minute, and a sample needs only a few.
        first_runs_only = per_op > 0 and "conv" in op
        for gen, args in [] if op == "variable" else official_tests(root, op, first_runs_only):
            if per_op and "fft" in op and np.prod(args.shapeList[0]) > 1024:
                continue  # the model's transform is quadratic: seconds for each of these
            needs = [sorted(args.argsDict.get(key, [])) for key in REQUIREMENTS]
            groups[f"{needs}{bool(args.errorName)}"][args.name()] = gen, args
        kinds = ["INT8", "FP16", "FP32"] if op == "variable" else []
        paths = [write_variable_test(root, kind, seed) for kind in kinds]
        for key, group in groups.items():
            count = min(per_op or len(group), len(group))
            for name in random.Random(f"{seed}{op}{key}").sample(sorted(group), count):
                gen, args = group[name]
                if not gen.serializeTest(args):
                    raise RuntimeError(f"could not build {name}")
                paths.append(root / gen.testPath)
        for path in paths:
            if not describe(path)["expected_failure"]:
                write_expected(path)
        print(f"{op}: {len(paths)} tests", flush=True)
