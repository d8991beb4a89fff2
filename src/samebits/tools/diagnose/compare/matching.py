"""Setting two sides up: which input of B gets each of A's, and which runner runs them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from samebits import tosa
from samebits.ir import State
from samebits.layers.lstm import Lstm
from samebits.runners import RUNNERS, execute
from samebits.tools.diagnose.capture.inputs import TestInput
from samebits.tools.diagnose.capture.sides import Feed, Side
from samebits.tools.diagnose.graph.alignment import Alignment
from samebits.tools.diagnose.graph.input_mapping import InputMapping
from samebits.tools.diagnose.graph.naming import input_namesakes
from samebits.tools.diagnose.graph.packed_products import block_length
from samebits.tools.diagnose.graph.pairs import Link
from samebits.tools.diagnose.graph.views import behind
from samebits.tools.diagnose.measures import CLEARLY, same_bits
from samebits.tools.diagnose.outputs.number_formats import NumberFormat
from samebits.tools.diagnose.outputs.pairing import io_order
from samebits.tools.diagnose.outputs.side_pair import SidePair, read_with
from samebits.tools.diagnose.report.records import Finding

# NRMSEs at which no other way to match the inputs is worth a try.
_NEAR_IF_LOSSY, _NEAR = 0.02, 1e-4
_UNLIKELY = 1.5  # a faulty first layer differs under every mapping, so the likeliest wins near ties
_MAX_TRIED, _INPUTS_TRIED = 16, 3


def reset_between_sequences(a: Side, b: Side) -> None:
    """Clears the state of TFLite's sequence operators before each call, if only one side has any.

    Those keep their last state whether or not the model is meant to, and their callers reset it.
    """
    for letter, side, other in (("A", a, b), ("B", b, a)):
        states = side.network.graph.states if side.network else ()
        if states and not other.is_stateful and all(map(_ends_a_sequence, states)):
            side.spec = replace(side.spec, resets=True)
            side.notes.append(
                f"Only {letter} keeps its recurrent layers' state between calls, so it was reset "
                "before each. Do so too when you run it, with reset_all_variables()."
            )


def _ends_a_sequence(state: State) -> bool:
    value = behind(state.update, tosa.Movement)
    has_steps = isinstance(value.op, Lstm) and value.operands[0].shape[0] > 1
    return state.is_variable_tensor and (has_steps or isinstance(value.op, tosa.WhileLoop))


def without_pair_saturation(side: Side, feed: Feed, timeout: float) -> None:
    """Switches off ONNX Runtime's pair saturation, which would hide how two files differ."""
    spec = side.spec
    if spec.runner_name == "onnxruntime" and not spec.explicit_runner and _has_int8(side):
        plain, exact = (
            execute(RUNNERS[name], side.job(), [feed], timeout)
            for name in ("onnxruntime", "onnxruntime-exact")
        )
        if isinstance(plain, list) and isinstance(exact, list):
            side.spec = replace(spec, runner=RUNNERS["onnxruntime-exact"])
            if not same_bits(plain[0].outputs, exact[0].outputs):
                side.notes.append(
                    "With its default options, ONNX Runtime gives other outputs on this "
                    "processor, where it clips pairs of int8 products or quantises a float input. "
                    "That was switched off here. A diff of that model alone shows it."
                )


def _has_int8(side: Side) -> bool:
    nodes = side.network.graph.nodes if side.network else []
    operands = (x for node in nodes for x in node.inputs)
    return side.network is None or any(x.dtype.bits == 8 or block_length(x) for x in operands)


def align(a: Side, b: Side, mapping: InputMapping) -> Alignment:
    """`a` has been run, and both have a network."""
    assert a.network and b.network
    mine, theirs = a.network.graph.inputs, b.network.graph.inputs
    links = [
        Link(mine[match.a.name], theirs[match.b.name], match.layout)
        for match in mapping
        if match.a.name in mine and match.b.name in theirs
    ]
    return Alignment(a.network, b.network, links, a.traces[0].dequantized)


def best_match(
    first: SidePair, mappings: Sequence[InputMapping], test_inputs: Sequence[TestInput]
) -> tuple[SidePair, list[Finding]]:
    """The way to feed B that brings the outputs nearest. `first` has the likeliest, by the names.

    If the outputs are apart in every way, the layers decide among those that the names allow.
    """
    a, b, test_inputs = first.a, first.b, test_inputs[:_INPUTS_TRIED]
    namesakes = input_namesakes(a.spec.interface, b.spec.interface)

    def misnamed(mapping: InputMapping) -> list[tuple[str, str]]:
        pairs = ((match.a.name, match.b.name) for match in mapping)
        return [(x, y) for x, y in pairs if namesakes.get(x, y) != y]

    def sides_for(mapping: InputMapping) -> SidePair:
        shapes = [[match.layout.b_shape for match in x] for x in (mapping, mappings[0])]
        side = (
            b.again()
            if shapes[0] == shapes[1]
            else read_with(b.spec, mapping, test_inputs[0].feed, a.frozen)
        )
        return SidePair(a, side, mapping, first.timeout)

    def apart(sides: SidePair) -> float:
        runs = [] if sides.has_dump else sides.run(test_inputs)
        return float(np.mean([x.nrmse for x in runs])) if runs and runs[0].outputs else np.inf

    near = _NEAR_IF_LOSSY if NumberFormat.coarsest((a, b)).is_lossy else _NEAR
    if not mappings[1:] or (own := apart(first)) < near:
        return first, []
    others = list(map(sides_for, mappings[1:_MAX_TRIED]))
    best = min(others, key=apart)
    if not CLEARLY * apart(best) < own:
        allowed = [first, *(x for x in others if not misnamed(x.mapping or ()))]
        best = _by_layers(allowed, test_inputs[0]) if allowed[1:] and a.network else first
    mapping = best.mapping or ()
    if (wrong := misnamed(mapping)) and not misnamed(mappings[0]):
        return best, [io_order("input", wrong)]
    if best is not first:
        matches = (f"{x.a.name} as {x.b.name}{', transposed' * x.layout.reorders}" for x in mapping)
        best.b.notes.append(
            f"The inputs were matched by what is computed from them: {'; '.join(matches)}."
        )
    return best, []


def _by_layers(choices: Sequence[SidePair], test_input: TestInput) -> SidePair:
    """The one whose alignment links the most similar tensors."""
    a, found = choices[0].a.again(), list[tuple[float, SidePair]]()
    a.run([test_input.feed], choices[0].timeout)
    for sides in (x for x in choices if x.b.network):
        total = align(a, sides.b, sides.mapping or ()).total_dissimilarity
        found.append((total * (_UNLIKELY if found else 1), sides))
        if not found[-1][0]:
            break
    return min(found, key=lambda entry: entry[0])[1] if found else choices[0]
