"""From a TOSA graph with our extensions to one that the specification allows, with the same bits.

Each place where the bits cannot be kept is reported through `approximated`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from samebits import tosa
from samebits.errors import UnsupportedError
from samebits.formats.model import Refusals
from samebits.formats.tosa.legalize import extensions, forms, types
from samebits.formats.tosa.legalize.bounds import Assume
from samebits.formats.tosa.legalize.guards import add_guards
from samebits.formats.tosa.legalize.interface import retype_interface
from samebits.formats.tosa.legalize.tabulation import tabulate
from samebits.formats.tosa.specification import SIGNATURES
from samebits.ir import DType, Graph, Op
from samebits.ir.regions import all_nodes
from samebits.ir.rewrite import Rule, rewrite

_RULES: Mapping[type[Op], Sequence[Rule]] = {
    tosa.Function: [extensions.expand_function, extensions.expand_whole_power],
    tosa.Table: [extensions.gather_wide_table],
    tosa.DynamicSlice: [extensions.gather_dynamic_slice],
    tosa.CumSum: [extensions.double_cumulative_sum],
    tosa.TopK: [extensions.select_top_k],
    tosa.ArgMax: [extensions.arg_max_of_wide_integers],
    tosa.Reduce: [extensions.multiply_integers_pairwise, types.retype],
    tosa.Scatter: [extensions.refuse_scatter_reduction, types.retype],
    tosa.Rescale: [forms.rescale_last_axis, forms.rescale_rounding, forms.rescale_ends],
    tosa.Conv: [forms.ungroup, forms.split_product],
    tosa.TransposeConv: [forms.ungroup, forms.crop_after_transpose_conv, forms.split_product],
    tosa.DepthwiseConv: [forms.split_product],
    tosa.MatMul: [forms.split_product],
    tosa.Resize: [forms.gather_resize],
    tosa.Concat: [forms.nest_concat],
    tosa.Pad: [forms.pad_with_computed_fill],
    tosa.Cast: [types.simplify_cast],
    tosa.Clamp: [types.split_clamp],
    tosa.Elementwise: [types.retype],
    tosa.Pool: [types.retype],
    tosa.Movement: [forms.drop_scalar_movement, types.retype],
    tosa.ControlFlow: [forms.scalar_condition, types.retype_regions],
    Op: [types.narrow_float64],
}
_INPUT_BITS = (31, 30, 24, 16)  # what a wide input may be limited to, so that its results fit


def legalize(graph: Graph) -> Graph:
    """Raises UnsupportedError for what has no form in TOSA."""
    graph = tabulate(graph)
    has_wide_input = any(x.dtype in types.WIDE for x in graph.parameters)
    for input_bits in _INPUT_BITS[:-1] if has_wide_input else ():
        try:
            return _legalized(graph, input_bits)
        except UnsupportedError:
            continue
    return _legalized(graph, _INPUT_BITS[-1])


def _legalized(graph: Graph, input_bits: int) -> Graph:
    graph = rewrite(retype_interface(graph, input_bits), _RULES)
    refusals = Refusals()
    for node in all_nodes(graph):
        place = next(iter(node.sources), node.op.name)
        if node.op.name not in SIGNATURES and not isinstance(node.op, Assume):
            refusals.add(f"{node.op.name}, which has no form in TOSA", place)
        for y in node.outputs:
            if y.dtype is not DType.INT48 and not types.can_be_carried(y):
                refusals.add(f"{y.dtype} values that may not fit TOSA's int32", place)
    refusals.check()
    return rewrite(add_guards(graph), _RULES)
