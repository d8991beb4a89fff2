"""From a TOSA graph with our extensions to one that the specification allows, with the same bits.

Each place where the bits cannot be kept is reported through `approximated`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from samebits import tosa
from samebits.errors.advice import advice
from samebits.formats.refusals import Refusals
from samebits.formats.tosa.legalize import extensions, restrictions, types, wide
from samebits.formats.tosa.legalize.guards import add_guards
from samebits.formats.tosa.legalize.interface import retype_interface
from samebits.formats.tosa.legalize.tabulation import tabulate
from samebits.formats.tosa.specification import SIGNATURES
from samebits.formats.writing.float64 import without_float64
from samebits.ir import DType, Graph, Op
from samebits.ir.regions import all_nodes
from samebits.ir.rewrite import Rule, rewrite
from samebits.passes.tensor_ranges import AssumeRange

NEXT_STEP = "Write a .tflite or an .onnx file, which have more operators, or change the model."

_PRODUCTS: Mapping[type[Op], Sequence[Rule]] = {
    tosa.PackedMatMul: [extensions.expand_packed_product],
    tosa.WeightedSum: [extensions.keep_all_terms],
}
_RULES: Mapping[type[Op], Sequence[Rule]] = {
    tosa.Function: [extensions.expand_function, extensions.expand_square, wide.compare_by_digits],
    tosa.Table: [extensions.gather_wide_table],
    tosa.DynamicSlice: [extensions.gather_dynamic_slice],
    tosa.CumSum: [extensions.double_cumulative_sum],
    tosa.TopK: [extensions.select_top_k],
    tosa.ArgMax: [extensions.arg_max_of_wide_integers],
    tosa.Reduce: [extensions.multiply_integers_pairwise, types.retype],
    tosa.Scatter: [extensions.refuse_scatter_reduction, types.retype],
    tosa.Rescale: [
        restrictions.rescale_last_axis,
        restrictions.rescale_rounding,
        restrictions.rescale_types,
    ],
    tosa.Conv: [restrictions.ungroup, restrictions.split_product],
    tosa.TransposeConv: [
        restrictions.ungroup,
        restrictions.crop_after_transpose_conv,
        restrictions.split_product,
    ],
    tosa.DepthwiseConv: [restrictions.split_product],
    tosa.MatMul: [restrictions.split_product, types.widen_product],
    tosa.Resize: [restrictions.gather_resize],
    tosa.Fft: [restrictions.split_long_fft],
    tosa.Concat: [restrictions.nest_concat],
    tosa.Pad: [restrictions.pad_with_computed_fill],
    tosa.Cast: [wide.truncate_earlier, wide.cast_by_digits, types.simplify_cast],
    wide.MustFit: [wide.drop_must_fit],
    tosa.Clamp: [types.split_clamp],
    tosa.Elementwise: [types.retype],
    tosa.Pool: [types.retype],
    tosa.Movement: [restrictions.drop_scalar_movement, types.retype],
    tosa.ControlFlow: [restrictions.scalar_condition, types.retype_regions],
    Op: [types.narrow_float64],
}
_FOR_WIDE_VALUES = (
    "compute in int32 in the model, by declaring its inputs so or by casting them first",
    "freeze those inputs with --const",
)


def legalize(graph: Graph) -> Graph:
    """Raises UnsupportedError for what has no form in TOSA."""
    graph = rewrite(graph, _PRODUCTS)
    graph = retype_interface(without_float64(tabulate(tosa.without_checks(graph)), "TOSA"))
    graph = rewrite(wide.bound_remainders(graph), {tosa.Function: [extensions.keep_exact_integers]})
    graph = rewrite(graph, _RULES)
    refusals, has_wide_values = Refusals(), False
    for node in all_nodes(graph):
        location = next(iter(node.sources), node.op.name)
        if node.op.name not in SIGNATURES and not isinstance(node.op, AssumeRange | wide.MustFit):
            refusals.add(f"{node.op.name}, which has no form in TOSA", location)
        if isinstance(node.op, tosa.Pool) and node.output.dtype in types.SMALL_UNSIGNED:
            refusals.add(
                f"{node.op.name} of {node.output.dtype}, which TOSA takes as signed", location
            )
        for y in node.outputs:
            if y.dtype is not DType.INT48 and not types.fits_file(y):
                refusals.add(f"{y.dtype} values that may not fit TOSA's int32", location)
                has_wide_values = True
    if has_wide_values:
        refusals.check(advice(*_FOR_WIDE_VALUES))
    refusals.check(NEXT_STEP)
    return rewrite(add_guards(graph), _RULES)
