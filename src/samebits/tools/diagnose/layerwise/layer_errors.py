"""Measuring the error of each pair of layers, and naming the rounding rules behind a small one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from samebits.tools.diagnose.capture.sides import RunTrace
from samebits.tools.diagnose.causes.rounding_rules import RoundingRule, presumed_rule
from samebits.tools.diagnose.graph.dequantized import dequantize, quantize, scale_of
from samebits.tools.diagnose.graph.pairs import LayerPair
from samebits.tools.diagnose.layerwise.conformance import Conformance
from samebits.tools.diagnose.layerwise.file_comparison import inputs_from_b
from samebits.tools.diagnose.layerwise.locating import located
from samebits.tools.diagnose.measures import error_stats
from samebits.tools.diagnose.report.records import ErrorStats, Finding, LayerError

_NO_ROUNDING = 32  # quantisation steps: two runners this far apart do not just round differently
FROM_HERE_ON = "float results differ from here on"
"""How the explanations begin that are given only for the first such layer."""


def layer_error(
    pair: LayerPair,
    a: RunTrace,
    b: RunTrace,
    conformance: Sequence[Conformance],
    who: Sequence[str],
) -> tuple[LayerError, Finding | None]:
    """The pair's row in the report, and a finding that explains its error if it has one."""
    link, blank = pair.output, located(Finding("rounding", False, "", fault=False), pair)
    row = LayerError(blank.operator or "input", blank.a_tensor, blank.b_tensor, None, None)
    if link.layout is None or link.b not in b.observed:
        return row, None
    scale = max(scale_of(link.a), scale_of(link.b))
    theirs = link.layout.inverse(b.dequantized(link.b))
    alone = accumulated = error_stats(a.dequantized(link.a), theirs, scale)
    given = [quantize(x, value.type) for x, value in zip(inputs_from_b(pair, a, b), pair.a.inputs)]
    first, second = (
        found.rules.get(subgraph.main.original) if subgraph.main else None
        for found, subgraph in zip(conformance, (pair.a, pair.b))
    )
    if link.a is link.b and first and first.exact and first == second:
        alone = ErrorStats()
    elif a.is_replayed and not pair.a.is_float:
        mine, first = presumed_rule(pair.a, given)
        alone = error_stats(dequantize(mine, link.a.type), theirs, scale)
    elif not all(np.array_equal(x, a.stored(value)) for x, value in zip(given, pair.a.inputs)):
        alone = error_stats(dequantize(a.run(pair.a, given), link.a.type), theirs, scale)
    row = replace(row, alone=alone, accumulated=accumulated)
    if not alone.differing or not accumulated.differing:
        return row, None
    if link.a is link.b and (alone.steps or 0) > _NO_ROUNDING and _is_one_product(pair):
        text = "The runners are too far apart for rounding, as when only one sum overflows."
        fix = "`samebits check` shows whether its accumulator can overflow."
        finding = Finding("unknown", False, text, fix, error=alone)
        return replace(row, faulty=True), located(finding, pair)
    explanation, proved = _explanation(pair, first, second, who)
    return row, replace(blank, explanation=explanation, proved=proved, error=alone)


def _is_one_product(pair: LayerPair) -> bool:
    return [node.is_linear for node in pair.a.anchors] == [True]


def _explanation(
    pair: LayerPair, first: RoundingRule | None, second: RoundingRule | None, who: Sequence[str]
) -> tuple[str, bool]:
    scales = scale_of(pair.a.output), scale_of(pair.b.output)
    if not any(scales):
        return f"{FROM_HERE_ON}, by {_float_rounding(pair)}.", False
    if first and second and math.isclose(*scales, rel_tol=1e-5):
        mine, theirs = first.named_against(second), second.named_against(first)
        if mine != theirs:
            return f"{who[0]} follows {mine}, and {who[1]} {theirs}.", first.exact and second.exact
    if pair.a.output is pair.b.output:
        return "the runners round differently, by rules that could not be named.", False
    return "the files round the same numbers at other scales or in other places.", False


def _float_rounding(pair: LayerPair) -> str:
    nodes = [*pair.a.all_nodes, *pair.b.all_nodes]
    constants = [x for node in nodes for x in node.constants.values()]
    if any(node.is_hybrid for node in nodes) or any(x.quantized for x in constants):
        return "what quantising the weights or the input gives"
    if any(node.output.dtype.is_half for node in nodes) or any(x.error for x in constants):
        return "what rounding to 16-bit floats gives"
    return "what another order of operations gives"
