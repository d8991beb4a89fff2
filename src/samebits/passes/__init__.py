"""The passes that decide a model's bits, and so come before every back end.

`canonicalize` is the pipeline for every model: `layout`, `merging` and `qdq`. `legalize` then gives
quantised layers the forms of TFLite's kernels, for the profiles and the writer that need them.
`state` comes last in the model graph. `attention` and `tensor_ranges` work on the TOSA graph.
"""

from collections.abc import Sequence
from contextlib import nullcontext

from samebits import layers, tosa
from samebits.ir import Graph, Node, Op, Value
from samebits.ir.rewrite import reapplied, rebuild, rewrite
from samebits.ir.sizes import varies
from samebits.passes.layout import SINK, TIDY
from samebits.passes.layout_effects import layout_decides_bits
from samebits.passes.merging import MERGE
from samebits.passes.qdq import QDQ

_VIEWS = (tosa.Transpose, tosa.Reshape, tosa.Annotate, layers.Quantize, layers.Dequantize)


def canonicalize(graph: Graph, fuse_qdq: bool) -> Graph:
    """The canonical graph, which defines the model's bits: fused layers, with channels last.

    `fuse_qdq` is for formats that write a quantised layer as a float one between conversions.
    """
    sizes_vary = varies([y.shape for node in graph.nodes for y in node.outputs])
    with tosa.in_any_form() if sizes_vary and not layout_decides_bits(graph) else nullcontext():
        graph = share_views(rewrite(graph, SINK))
        graph = rewrite(graph, MERGE | QDQ if fuse_qdq else MERGE)
        graph = rewrite(rewrite(graph, SINK), MERGE)  # fusing may have brought transposes together
        return share_views(rewrite(graph, TIDY))


def share_views(graph: Graph) -> Graph:
    """Common subexpression elimination for transposes, reshapes and changes of quantisation."""
    made: dict[tuple[Op, Value], Sequence[Value]] = {}
    reshapes: dict[Value, list[Value]] = {}  # hashing a shape would fix its sizes

    def translate(node: Node, inputs: list[Value]) -> Sequence[Value]:
        if not isinstance(node.op, _VIEWS):
            return reapplied(node, inputs)
        if isinstance(node.op, tosa.Reshape):
            known = reshapes.setdefault(inputs[0], [])
            if not (same := [y for y in known if tosa.same_shapes(y.shape, node.op.shape)]):
                known += (same := [node.op(*inputs)])
            return same
        if (key := (node.op, inputs[0])) not in made:
            made[key] = node.op.apply(*inputs)
        return made[key]

    return rebuild(graph, translate)
