"""Writing the quantised model with free sizes, after it was calibrated for fixed ones."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from samebits import layers, tosa
from samebits.content import release_heap
from samebits.errors import SamebitsError, UnsupportedError, support
from samebits.ir import Array, Graph, Node, Quantization, Shape, Value
from samebits.layers.layer import data_of
from samebits.runners import RUNNERS, Job, RunFailure, execute
from samebits.tools.convert.free_sizes import (
    FreeSizes,
    keeping_sizes_free,
    resized,
)
from samebits.tools.convert.report import TensorDifference
from samebits.tools.quantize.building import quantized_graph
from samebits.tools.quantize.network import FloatNetwork, OneSizeError
from samebits.tools.quantize.planning import QuantizationPlan
from samebits.tools.quantize.writing import QuantizedFile, write

# An axis of size 1 turns one of these into the other, or into nothing.
_VIEWS = tosa.Reshape | tosa.Transpose


def layers_with_varying_constants(network: FloatNetwork) -> list[Node]:
    """Those that read a float constant which follows the sizes, such as a rotary embedding's.

    Rounding such a constant to integers would fix the sizes.
    """
    spec = network.spec
    if not spec.varying:
        return []
    free = FreeSizes(network.source.model, spec.constants, spec.shapes, spec.varying)
    try:
        with tosa.in_any_form():
            varying = _families(FloatNetwork(spec, free.shapes))
    except SamebitsError:  # `freed` meets the same error, and reports it
        return []
    families = _families(network)
    return [
        root.node
        for key, (root, *_) in (families.items() if families.keys() == varying.keys() else ())
        if root.node and any(x.formula and x.dtype.is_float for x in varying[key][0].operands)
    ]


def freed(
    network: FloatNetwork,
    plan: QuantizationPlan,
    fixed: QuantizedFile,
    sample: Mapping[str, Array],
    required: Sequence[Mapping[str, Shape]] = (),
) -> QuantizedFile:
    """The file with as many free sizes as it can have. It must take the `required` shapes."""
    spec = network.spec
    found, notices = keeping_sizes_free(
        network.source.model,
        spec.constants,
        spec.shapes,
        spec.dimensions,
        lambda free: (_with_free_sizes(network, plan, fixed, sample, free), free),
    )
    if required and not (found and all(map(found[1].takes, required))):
        raise OneSizeError("no one file takes the sizes of all samples")
    file = found[0] if found else fixed
    return replace(file, notices=(*notices, *file.notices))


def _with_free_sizes(
    network: FloatNetwork,
    plan: QuantizationPlan,
    fixed: QuantizedFile,
    sample: Mapping[str, Array],
    free: FreeSizes,
) -> QuantizedFile:
    """It must compute what `fixed` does, and at other sizes what a file for those would."""
    signatures = network.source.model.signatures
    graph = _quantized_for(free.shapes, network, plan)
    file = write(graph, plan.settings, signatures, sample, fixed.interface, free)
    points = free.points_to_verify(graph.results)
    samples = [sample, *(resized(sample, free.shapes_at(point)) for point in points)]
    graphs = (_quantized_for(free.shapes_at(point), network, plan) for point in points)
    others = [
        write(other, plan.settings, signatures, x, fixed.interface)
        for other, x in zip(graphs, samples[1:])
    ]
    # LiteRT's other kernels round differently, and the shapes decide which of them run.
    runner = "litert-ref" if file.runner == "litert" else file.runner
    if runner != file.runner:
        _outputs(file, file.runner, samples)
    for found, other, x in zip(_outputs(file, runner, samples), [fixed, *others], samples):
        for name, y, expected in zip(file.interface.outputs, found, *_outputs(other, runner, [x])):
            difference = TensorDifference.of(name, runner, y, expected)
            support(difference.agrees, str(difference))
    return replace(file, signature=fixed.signature)


def _outputs(
    file: QuantizedFile, runner: str, samples: list[Mapping[str, Array]]
) -> list[list[Array]]:
    feeds = [file.interface.feeds(x)[1] for x in samples]
    release_heap()  # the runtime's process needs the room
    outcome = execute(RUNNERS[runner], Job(file.content), feeds)
    if isinstance(outcome, RunFailure):
        raise UnsupportedError(f"{RUNNERS[runner].title} cannot run the file: {outcome.message}")
    return [result.outputs for result in outcome]


def _families(network: FloatNetwork) -> dict[object, list[Value]]:
    """Each tensor with the views of it, under a key that does not depend on the sizes."""
    families: dict[object, list[Value]] = {}
    keys: dict[Value, object] = {}
    counts: Counter[str] = Counter()
    for x in network.tensors:
        if isinstance(x.op, _VIEWS) and x.operands[0] in keys:
            keys[x] = keys[x.operands[0]]
        else:
            counts[kind := f"{x.op and x.op.name} {getattr(x.op, 'function', '')}"] += 1
            keys[x] = kind, counts[kind]
        families.setdefault(keys[x], []).append(x)
    return families


def _quantized_for(
    shapes: Mapping[str, Shape], network: FloatNetwork, plan: QuantizationPlan
) -> Graph:
    """The model for other shapes, with the scales, weights and biases that `plan` gives."""
    other = FloatNetwork(network.spec, shapes)
    known, families, quantized = _families(network), _families(other), set(plan.layers)
    support(known.keys() == families.keys(), "the model has other layers")
    chosen, scales, constants, factors = [], dict[int, Quantization](), {}, dict[int, Array]()
    for key, (root, *views) in families.items():
        twin, *twin_views = (network.positions[x] for x in known[key])
        has_integer_views = not quantized.isdisjoint(twin_views or [twin])
        chosen += [
            other.positions[x] for x in [root] * (twin in quantized) + views * has_integer_views
        ]
        if found := [plan.scales[at] for at in (twin, *twin_views) if at in plan.scales]:
            scales |= {other.positions[x]: found[0] for x in (root, *views)}
        if twin in plan.constants:
            constants[other.positions[root]] = plan.constants[twin]
            if not isinstance(root.op, layers.Linear):
                for at in plan.constants[twin]:
                    mine, theirs = root.operands[at].literal, data_of(known[key][0].operands[at])
                    is_same = mine is not None and np.array_equal(mine, theirs)
                    support(is_same, "a constant that was rescaled depends on the sizes")
        if twin in plan.factors:
            factors |= {other.positions[x]: plan.factors[twin] for x in (root, *views)}
    moved = QuantizationPlan(plan.settings, tuple(chosen), scales, {}, constants, factors)
    return quantized_graph(other, moved)[0]
