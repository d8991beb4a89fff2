"""What `quantize` says about a file that is poorer than it should be."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from samebits.ir import Node
from samebits.tools.quantize.network import FloatNetwork, layer_name
from samebits.tools.quantize.planner import Planner
from samebits.tools.quantize.planning import uneven_concats
from samebits.tools.quantize.precision import SENSITIVE
from samebits.tools.quantize.search import Candidate
from samebits.tools.quantize.selection import PRODUCTS
from samebits.tools.quantize.settings import GOOD_SQNR

_NAMED = 5  # layers, in an error
_MORE_KEPT = 3  # layers, as advice
_ACCEPT = "A lower --min-sqnr accepts the file as it is."
_NOT_FINITE = (
    "Only one of the two models gives a NaN or an infinity: leave out samples that have one, "
    "or pass --keep-float for the layers before a root, a division or a logarithm."
)


def _worst(network: FloatNetwork, found: Candidate) -> str:
    y = min(found.judged, key=found.judged.__getitem__)
    name = next((name for name, x in network.graph.outputs.items() if x is y), layer_name(y))
    return f"the SQNR of {name!r} is {found.sqnr:.1f} dB"


def _ways_to_widen(network: FloatNetwork, found: Candidate) -> str:
    settings = found.plan.settings
    products = sum(isinstance(network.tensors[at].op, PRODUCTS) for at in found.plan.layers)
    more = min(_MORE_KEPT, products - 1)  # one must be left to quantise
    kept = sum(reason == SENSITIVE for reason in found.precision.kept.values())
    steps = [f"--keep-sensitive {kept + more}"] * (more > 0)
    if settings.dtype.bits == 8 and not settings.io_type:
        steps.append("--activations int16")
    if settings.activations and replace(settings, activations=None).may_widen:
        steps.append("no --activations, which gives each layer what it needs")
    return ", or ".join(steps)


def warnings_for(planner: Planner, found: Candidate) -> Iterator[str]:
    network, settings = planner.network, planner.settings
    for y, fault in uneven_concats(network, planner.stats, found.plan):
        name = repr(layer_name(y))
        yield f"{name} {fault}. Make them separate outputs, or pass --keep-float {name}."
    if settings.min_sqnr is None and settings.required_sqnr <= found.sqnr < GOOD_SQNR:
        ways = _ways_to_widen(network, found)
        yield f"{_worst(network, found)}." + f" For {GOOD_SQNR:g} dB, try {ways}." * bool(ways)


def shortfall(network: FloatNetwork, found: Candidate, sensitivities: Mapping[Node, float]) -> str:
    settings, integer = found.plan.settings, {network.tensors[at] for at in found.plan.layers}
    ways = "" if settings.may_widen else _ways_to_widen(network, found)
    worst = [(x, sqnr) for x, sqnr in sensitivities.items() if x.outputs[0] in integer][:_NAMED]
    named = ", ".join(f"{layer_name(x.output)!r} ({sqnr:.1f} dB alone)" for x, sqnr in worst)
    return (
        f"{_worst(network, found)}, and {settings.required_sqnr:g} dB is required. "
        + f"The layers that cost most are {named}. " * bool(named)
        + "Check the preprocessing"
        + f", then try {ways}" * bool(ways)
        + f". {_NOT_FINITE if found.sqnr == -math.inf else _ACCEPT}"
    )
