"""The generated cases, each named by its kind and seed, and batches of them as one graph."""

from dataclasses import dataclass, replace

from samebits.ir import DType, Graph
from samebits.ir.floats import portable_floats
from samebits.passes.attention import hide_masked_keys
from tests.generated import pinned
from tests.support import guarded, schedules
from tests.support.random_attention import RandomAttention
from tests.support.random_chains import RandomChain
from tests.support.random_graphs import RandomGraph
from tests.support.random_values import Draws
from tests.tools.compile.samples import Sample

_LAYER_TYPES = [
    *(DType.INT8, DType.FLOAT32, DType.UINT8, DType.INT8),
    *(DType.FLOAT16, DType.INT16, DType.FLOAT32, DType.FLOAT64, DType.BFLOAT16),
]


@dataclass
class Case:
    name: str
    graph: Graph
    inputs: list
    layer_count: int = 0


def chain(seed):
    found = RandomChain(seed)
    return Case(f"chain:{seed}", found.graph, found.inputs)


def layers(seed):
    """Small enough for several to fit a microcontroller's memory."""
    dtype = _LAYER_TYPES[seed % len(_LAYER_TYPES)]
    found = RandomGraph(seed, dtype, chains=1, sizes=(1, 2, 3, 5, 7, 9))
    return Case(f"layers:{seed}", found.graph, found.inputs, found.layer_count)


def attention(seed):
    found = RandomAttention(seed, 1, hostile=True)
    return Case(f"attention:{seed}", hide_masked_keys(found.graph), found.inputs)


def portable(name):
    """A case under the portable contract, with inputs around its thresholds."""
    with portable_floats():
        case = case_named(name)
    draws = Draws(list(name.encode()))
    return replace(case, name=f"portable:{name}", inputs=list(map(draws.made_small, case.inputs)))


def case_named(name):
    kind, _, seed = name.partition(":")
    if kind == "portable":
        return portable(seed)
    if kind == "pinned":
        return Case(name, *pinned.built(seed))
    if kind == "schedule":
        found = schedules.Case(seed)
        return Case(name, found.graph, found.inputs)
    return {"chain": chain, "layers": layers, "attention": attention}[kind](int(seed))


def joined(cases):
    """One model, since starting a compiler costs more than a case does."""
    graph = guarded.joined([case.graph for case in cases])
    graph = replace(graph, is_portable=cases[0].graph.is_portable)
    return Sample.of_graph("generated", graph, [x for case in cases for x in case.inputs])
