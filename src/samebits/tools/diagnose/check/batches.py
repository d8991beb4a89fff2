"""Layers that make one sample's result depend on the other samples of its batch.

The model is read for a batch of a prime size that divides no other size in it. Wherever reshapes
and transposes then move the batch, an axis holds it exactly if that prime divides its length.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from itertools import count

from samebits import layers, tosa
from samebits.errors import SamebitsError
from samebits.formats.model import Model
from samebits.ir import Array, Graph, Node, Shape
from samebits.layers.sums import Sum
from samebits.tools.diagnose.check.hazard import Hazard
from samebits.tools.diagnose.graph.nodes import summed_terms
from samebits.tools.diagnose.graph.subgraphs import tensor_name

_NOT_A_BATCH = re.compile("seq|time|len|frame|step|token|sample|node|point", re.IGNORECASE)
_DYNAMIC = (
    "One range is taken over the whole batch, as dynamic quantisation does, so a sample's result "
    "depends on the others, and on their padding.",
    "Run one sample at a time, or quantise statically.",
)
_MIXED = (
    "The layer works along the batch, so a sample's result depends on the others.",
    "Check its axis, and that the model was exported for inference.",
)


def _mixed(node: Node) -> int:
    """How many values of its operand the node combines into one result."""
    op, x = node.op, node.inputs[0]
    if isinstance(op, tosa.Reduce | layers.Mean | Sum):
        return summed_terms(node)
    return x.shape[op.axis] if isinstance(op, layers.Softmax) else 1


def _is_range(node: Node) -> bool:
    return getattr(node.op, "kind", None) in ("MIN", "MAX") and node.output.type.size == 1


def _batch_axes(model: Model, name: str) -> list[int]:
    """The axes of an input that have the size of the first input's first axis, if that is open."""
    first = next((x for x in model.inputs if x.shape), None)
    symbol = first.shape[0] if first and first.shape else None
    if isinstance(symbol, str) and _NOT_A_BATCH.search(symbol):
        return []
    shape = next(x.shape or () for x in model.inputs if x.name == name)
    axes = [at for at, size in enumerate(shape) if size == symbol != "?" and isinstance(size, str)]
    is_open = shape and (isinstance(shape[0], str) or 0 in model.resizable.get(name, ()))
    return axes or ([0] if is_open else [])


def _unused_prime(graph: Graph) -> int:
    sizes = {size for node in graph.nodes for x in node.inputs for size in x.shape if size}
    primes = (n for n in count(2) if all(n % k for k in range(2, math.isqrt(n) + 1)))
    return next(n for n in primes if all(size % n for size in sizes))


def _mixing_nodes(
    model: Model, graph: Graph, shapes: Mapping[str, Shape], frozen: Mapping[str, Array]
) -> list[Node]:
    axes = {name: _batch_axes(model, name) for name in shapes}
    if not any(axes.values()):
        # A fixed first size need not be a batch, so only what spans the whole tensor counts.
        ends = (*graph.inputs.values(), *graph.outputs.values())
        is_batched = len({x.shape[0] for x in ends if x.rank > 1} or {1, 2}) == 1
        is_batched &= all(x.rank > 1 and x.shape[0] > 1 for x in graph.outputs.values())
        return [node for node in graph.nodes if is_batched and _is_range(node)]
    prime = _unused_prime(graph)
    batched = {
        name: tuple(prime if at in axes[name] else size for at, size in enumerate(shape))
        for name, shape in shapes.items()
    }
    try:
        graph = model.read(batched, frozen)
    except SamebitsError:  # the model takes no other batch, whatever it declares
        return []
    if all(y.type.size % prime for y in graph.outputs.values()):
        return []  # no output has a row for each sample
    floats = (
        x for x in graph.nodes if x.inputs and (x.output.dtype.is_float or x.output.quantization)
    )
    return [node for node in floats if (terms := _mixed(node)) and terms % prime == 0]


def batch_hazards(
    model: Model, graph: Graph, shapes: Mapping[str, Shape], frozen: Mapping[str, Array]
) -> Iterator[Hazard]:
    """`graph` is the model as it was read for `shapes` and the `frozen` inputs."""
    nodes = _mixing_nodes(model, graph, shapes, frozen)
    found = {tensor_name(x.output): _DYNAMIC if _is_range(x) else _MIXED for x in nodes}
    return (Hazard("batch-dependent", name, *texts) for name, texts in found.items())
