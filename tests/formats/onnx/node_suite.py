"""ONNX's backend node tests, through `samebits.onnx_backend` and judged by ONNX's own comparison.

    python -m tests.formats.onnx.node_suite [OPTION...] [NAME...]

Without `--data` the cases are those of the installed onnx. With it they are those that a release
up to 1.21 keeps in `onnx/backend/test/data/node`.
"""

import argparse
import json
import sys
import traceback
import warnings
from collections import Counter
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from samebits import SamebitsWarning, UnsupportedError, onnx_backend
from samebits.backends.native import chosen_isa
from samebits.formats.ops.operands import NeedsValuesError
from samebits.formats.refusals import RefusedError
from samebits.ir import Graph
from samebits.loader import Source
from tests.support.checks import assert_same_bits, run_everywhere

BATCH = 100
_RANDOM = dict.fromkeys(
    ["bernoulli*", "training_dropout", "training_dropout_default*", "training_dropout_mask"],
    "it expects the random numbers that NumPy drew",
)
DISPUTED = {
    "1.21": {
        **_RANDOM,
        "resize_downsample_scales_*_align_corners": "ONNX has since corrected the expected values",
        "qlinearmatmul_?D_int8_*": "ONNX has since corrected the expected values",
        "maxunpool_export_with_output_shape": "ONNX has since corrected the expected values",
        "dft_inverse*": "it expects a rounding error of 2e-7 where the answer is 0",
    },
    "1.24": {
        **_RANDOM,
        "dft_inverse*": "it expects a rounding error of 2e-7 where the answer is 0",
        "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
            "it counts what ceil_mode adds, unlike ONNX Runtime and the same test in 1.21"
        ),
        "attention_4d_causal_fp16_expanded": "its tolerance is below one step of float16",
        "logsoftmax_small_log_probability_*_expanded": "the given nodes round 1 + tiny to 1",
        "logsoftmax_small_log_probability_*_expanded_ver18": "the given nodes round 1 + tiny to 1",
    },
}
"""Cases that run, but whose expected values cannot be met, or are wrong. None counts as passed."""


def _judged(name, kind, why, release):
    patterns = DISPUTED.get(release, {}).items()
    reasons = [reason for pattern, reason in patterns if fnmatch(name, f"test_{pattern}")]
    if not reasons:
        return kind, why
    if kind == "failed" and "Not equal to tolerance" in why:
        return "disputed", reasons[0]
    return "failed", why or "it passes, but is listed as disputed"


def refused_list(release):
    return Path(__file__).with_name(f"refused-{release}.txt")


def stored_cases(data):
    """Each case as (name, model, data sets, rtol, atol). Only tensors can be decoded."""
    for folder in sorted(data.glob("test_*")):
        sets = [
            [list(_stored_tensors(sample, side)) for side in ("input", "output")]
            for sample in sorted(folder.glob("test_data_set_*"))
        ]
        given = json.loads(path.read_text()) if (path := folder / "data.json").exists() else {}
        model = onnx.load(folder / "model.onnx")
        yield folder.name, model, sets, given.get("rtol", 1e-3), given.get("atol", 1e-7)


def _stored_tensors(sample, side):
    for position in range(len(list(sample.glob(f"{side}_*.pb")))):
        yield onnx.load_tensor(sample / f"{side}_{position}.pb")


def installed_cases():
    with warnings.catch_warnings(action="ignore"):  # from the NumPy that makes the expected values
        cases = load_model_tests(kind="node")
    return [(case.name, case.model, case.data_sets, case.rtol, case.atol) for case in cases]


def _arrays(tensors):
    return [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in tensors]


def outcome(case, backend):
    """("passed", ""), ("refused", the features) or ("failed", what went wrong)."""
    _, model, sets, rtol, atol = case
    try:
        with warnings.catch_warnings(action="ignore", category=SamebitsWarning):
            prepared = onnx_backend.prepare(model, backend=backend, threads=1)
            for inputs, expected in sets:
                found = prepared.run(arrays := _arrays(inputs))
                Runner.assert_similar_outputs(_arrays(expected), found, rtol, atol)
                if backend != "reference":
                    assert_same_bits(
                        found, onnx_backend.run_model(model, arrays, backend="reference")
                    )
    except UnsupportedError as error:
        return "refused", "; ".join(getattr(error, "locations", [str(error)]))
    except Exception:
        return "failed", traceback.format_exc(-3)
    return "passed", ""


def run(cases, backend, release):
    """The outcome of each case, and the list of refusals as it is checked in."""
    outcomes = {case[0]: _judged(case[0], *outcome(case, backend), release) for case in cases}
    refused = [f"{name}: {why}" for name, (kind, why) in outcomes.items() if kind == "refused"]
    return outcomes, sorted(refused)


def _lowered(model, arrays):
    """The TOSA graph that a session runs for these inputs, and its arguments. Empty for stages."""
    source, frozen = Source(model), {}
    inputs = {info.name: np.asarray(x) for info, x in zip(source.model.inputs, arrays)}
    while True:
        try:
            shapes = {name: x.shape for name, x in inputs.items()}
            graph = source.recipe(shapes, frozen, in_stages=True).lower()
        except RefusedError:
            return Graph.of([], []), []
        except NeedsValuesError as needed:
            frozen |= {name: inputs[name] for name in needed.names}
        else:
            return graph, [*map(inputs.get, graph.inputs), *(x.initial for x in graph.states)]


def compile_together(cases):
    """The cases whose bytes on `cpu` are not the reference's. They share one compiler run."""
    graphs, arguments = zip(*(_lowered(model, _arrays(sets[0][0])) for _, model, sets, *_ in cases))
    joined = Graph.of(
        [x for graph in graphs for x in graph.parameters],
        [y for graph in graphs for y in graph.results],
    )
    try:
        run_everywhere(joined, [x for arrays in arguments for x in arrays], [chosen_isa()])
    except Exception:
        if len(cases) == 1:
            return [f"{cases[0][0]} on cpu\n{traceback.format_exc(-3)}"]
        half = len(cases) // 2
        return compile_together(cases[:half]) + compile_together(cases[half:]) or ["a batch failed"]
    return []


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="run only cases whose names contain one of these")
    parser.add_argument("--backend", default="reference")
    parser.add_argument("--batches", action="store_true", help="also check cpu, in batches")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--update", action="store_true", help="rewrite the list of refusals")
    options = parser.parse_args(arguments)
    release = "1.21" if options.data else ".".join(onnx.__version__.split(".")[:2])
    cases = stored_cases(options.data) if options.data else installed_cases()
    chosen = [case for case in cases if any(name in case[0] for name in options.names or [""])]
    outcomes, refused = run(chosen, options.backend, release)

    problems = [f"{name}\n{why}" for name, (kind, why) in outcomes.items() if kind == "failed"]
    if options.batches:
        ran = [case for case in chosen if outcomes[case[0]][0] in ("passed", "disputed")]
        for at in range(0, len(ran), BATCH):
            problems += compile_together(ran[at : at + BATCH])
    if options.update and not options.names:
        refused_list(release).write_text("".join(f"{line}\n" for line in refused))
    elif not options.names:
        lines = refused, refused_list(release).read_text().splitlines()
        found, listed = ({line.partition(":")[0] for line in side} for side in lines)
        problems += [f"refused, but not listed: {name}" for name in found - listed]
        problems += [f"listed, but not refused: {name}" for name in listed - found]
    counts = Counter(kind for kind, _ in outcomes.values())
    totals = ", ".join(
        f"{counts[kind]} {kind}" for kind in ("passed", "refused", "disputed", "failed")
    )
    print(*problems, f"onnx {release} on {options.backend}, of {len(outcomes)}: {totals}", sep="\n")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
