"""Writing the model graph as a TFLite file.

Rules rewrite the graph until it holds built-in operators only. A layer without a rule of its own
is lowered, and an elementwise operator without one is spelled out from its scalar expression, so
whatever the readers can express can be written.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from samebits import layers, tosa
from samebits.content import Content
from samebits.formats.model import SignatureKeys
from samebits.formats.refusals import Refusals
from samebits.formats.tflite.writer import (  # noqa: F401  (they fill SELECT)
    checks,
    elementwise,
    movement,
    products,
    reductions,
    sizes,
    windows,
)
from samebits.formats.tflite.writer.builtin import SELECT, Builtin, builtin, int32, writes
from samebits.formats.tflite.writer.channels import without_shuffles
from samebits.formats.tflite.writer.flatbuffer import TfliteBuilder
from samebits.formats.tflite.writer.fusions import fuse
from samebits.formats.tflite.writer.hybrid import hybrid_product
from samebits.formats.tflite.writer.loops import unrolled
from samebits.formats.tflite.writer.micro import mended_for_micro
from samebits.formats.tflite.writer.precision import in_float32
from samebits.formats.tflite.writer.recurrent import fuse_lstms
from samebits.formats.tflite.writer.sharing import without_repeats
from samebits.formats.tflite.writer.weights import KEEP_QUANTIZED, keep_blocks, with_float16_weights
from samebits.formats.tflite.writer.workarounds import (
    copy_before_overwriting,
    pass_constant_results,
)
from samebits.formats.writing import simpler
from samebits.formats.writing.sizes import FreeShapes, with_wildcard
from samebits.ir import DType, Graph, Node, Value
from samebits.ir.regions import all_nodes
from samebits.ir.rewrite import rewrite, with_formulas_as_nodes
from samebits.numerics.profiles import MICRO
from samebits.passes.layout import compose_reshapes
from samebits.passes.qdq import drop_annotation

_FORMULA_ROUNDS = 2  # rules make new formulas. Any that is left then fixes its sizes


@dataclass(frozen=True)
class TfliteFile:
    """`graph` holds the file's operators, and `tensors` the index of each of its values."""

    content: Content
    graph: Graph
    tensors: Mapping[Value, int]
    operator_counts: Mapping[str, int]

    @property
    def nodes(self) -> list[Node]:
        """The operators of every subgraph."""
        return [node for node in all_nodes(self.graph) if not isinstance(node.op, tosa.Annotate)]


def write_tflite(
    graph: Graph,
    small_weights: bool = True,
    signatures: Sequence[SignatureKeys] = (),
    free: FreeShapes | None = None,
    float16_weights: bool = False,
) -> TfliteFile:
    """A file that means what `graph` does under the TFLite profiles.

    The graph of any other format must go through `passes.legalize` first. Without
    `small_weights`, the weights of float layers are stored as float32, so that they need no RAM,
    and the forms that TFLite Micro runs wrongly are avoided.
    Without `signatures`, the file has one that calls each input and output by its name.
    `free` is needed if sizes vary. With `float16_weights`, or if the graph has that type, it also
    stores the float32 constants that it holds exactly.
    """
    first = KEEP_QUANTIZED if small_weights else {}
    rules = SELECT | {kind: [rule, *SELECT[kind]] for kind, rule in first.items()}
    float16_weights |= any(x.dtype is DType.FLOAT16 for n in all_nodes(graph) for x in n.inputs)
    graph = in_float32(fuse_lstms(checks.as_operators(graph), only_tanh=not small_weights))
    graph = without_shuffles(fuse(graph, has_gelu=small_weights))
    if small_weights:
        graph = rewrite(graph, {tosa.Cast: [hybrid_product], tosa.WhileLoop: [unrolled]})
    else:
        graph = mended_for_micro(graph)
    selected = rewrite(with_formulas_as_nodes(graph, tosa.annotate), rules)
    for _ in range(_FORMULA_ROUNDS):
        if (computed := with_formulas_as_nodes(selected, tosa.annotate)) is not selected:
            selected = rewrite(computed, rules)
    if small_weights:
        selected = rewrite(selected, {Builtin: [keep_blocks]})
    if small_weights and float16_weights:
        selected = with_float16_weights(selected)
    selected = rewrite(
        selected, {tosa.Reshape: [_reshape], tosa.ControlFlow: [pass_constant_results]}
    )
    selected = rewrite(without_repeats(selected), {Builtin: [copy_before_overwriting]})
    refusals = Refusals()
    for node in all_nodes(selected):
        if not _has_kernel(node):
            operand = (node.inputs or node.outputs)[0].type.plain
            refusals.add(f"{node.op.name} of {operand} in TFLite", next(iter(node.sources), ""))
    refusals.check()
    file = TfliteBuilder(selected, signatures, free)
    return TfliteFile(file.pack(), selected, file.tensors, dict(file.operators.most_common()))


def _has_kernel(node: Node) -> bool:
    if isinstance(node.op, Builtin):
        types = {x.dtype for x in node.inputs + node.outputs}
        return DType.UINT64 not in types or node.op.code in ("RESHAPE", "BITCAST")
    return isinstance(node.op, tosa.ControlFlow | tosa.Annotate)


def _reshape(node: Node) -> Value:
    """Reshapes are written last, when those that the other rules made have been composed."""
    return builtin(
        "RESHAPE", node.output.type, node.inputs[0], int32(with_wildcard(node.output.shape))
    )


@writes(layers.Layer)
def _lower(op: layers.Layer, y: Value, *operands: Value) -> Sequence[Value]:
    assert y.node is not None
    return simpler.lowered(y.node, MICRO)


SELECT[tosa.Reshape] = [compose_reshapes]
SELECT[tosa.Annotate] = [drop_annotation]
