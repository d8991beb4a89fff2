"""Running a batch of cases on the targets, and finding the cases whose bytes differ."""

import itertools
import secrets
from functools import partial

import numpy as np

from samebits.backends import opencl
from samebits.backends.cpu import CpuExecutable
from samebits.backends.executable import Recipe
from samebits.backends.gpu import GpuExecutable
from samebits.errors import BackendError
from samebits.numerics.hashing import canonical_bytes
from tests.backends.gpu.devices import CANDIDATES
from tests.generated.cases import case_named, joined
from tests.support import isas
from tests.tools.compile import table
from tests.tools.compile.machines import MACHINES, platform_for, sharing_a_library

BACK_ENDS = [*isas.NAMES, "gpu", "gpu-candidates"]
"""The targets that run in this process. The others are `MACHINES`."""


def missing(target):
    """What must be installed before the target can run, if anything."""
    if target.startswith("gpu"):
        try:
            opencl.chosen_device()
        except opencl.NoDeviceError:
            return "an OpenCL device, such as pocl-opencl-icd"
    return MACHINES[target].missing if target in MACHINES else None


def _in_process(name, sample):
    recipe = Recipe(secrets.token_hex(), lambda: sample.model.graph)
    if name == "gpu-candidates":
        forced = ((n, GpuExecutable(recipe, candidate=n)) for n in CANDIDATES)
        return [(f"gpu, candidate {n}", each.run(sample.inputs), True) for n, each in forced]
    if name == "gpu":
        executable = GpuExecutable(recipe)
    else:
        executable = CpuExecutable(recipe, 1, isas.runnable(name))
    return [(name, executable.run(sample.inputs), True)]


def _on_machines(machines, sample):
    runs = table.run(machines, platform_for(machines), [sample])
    return [(machine.name, found.outputs, found.passed_self_test) for machine, _, found, _ in runs]


def _difference(found, expected):
    if canonical_bytes(found) == canonical_bytes(expected):
        return None
    a, b = (np.frombuffer(canonical_bytes(x), f"u{x.itemsize}") for x in (found, expected))
    first = np.flatnonzero(a != b)[0]
    counts = f"{np.count_nonzero(a != b)} of {a.size} differ"
    return f"{counts}; element {first} is {found.flat[first]!r}, not {expected.flat[first]!r}"


def _differences(run, title, cases, sample):
    """A batch that cannot be built or run is halved until the case at fault is alone.

    If both halves pass, the batch is at fault, unless it was only too large for a board's memory.
    """
    try:
        results = run(sample)
    except (AssertionError, BackendError) as error:
        if len(cases) == 1:
            yield f"{cases[0].name} on {title}: {error}"
            return
        halves = cases[: len(cases) // 2], cases[len(cases) // 2 :]
        lines = [line for half in halves for line in _differences(run, title, half, joined(half))]
        if not lines and not title.startswith("cortex-m"):
            yield f"{cases[0].name} to {cases[-1].name}, only together, on {title}: {error}"
        yield from lines
        return
    for target, outputs, passed_self_test in results:
        pairs = zip(outputs, sample.expected, strict=True)
        for case in cases:
            for number, pair in enumerate(itertools.islice(pairs, len(case.graph.results))):
                if text := _difference(*pair):
                    yield f"{case.name} on {target}: in output {number}, {text}"
        if not passed_self_test:
            yield f"{cases[0].name} to {cases[-1].name} on {target}: the self-test failed"


def differences(names, targets):
    """A line for each output of a case in which a target departs from `reference`."""
    runs = {name: partial(_in_process, name) for name in targets if name in BACK_ENDS}
    for machines in sharing_a_library(MACHINES[x] for x in targets if x not in BACK_ENDS):
        runs[", ".join(machine.name for machine in machines)] = partial(_on_machines, machines)
    cases = [case_named(name) for name in names]
    sample = joined(cases)
    return [line for title, run in runs.items() for line in _differences(run, title, cases, sample)]
