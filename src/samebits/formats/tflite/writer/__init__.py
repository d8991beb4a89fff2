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
from samebits.formats.tflite.writer.micro import check_for_micro, without_micro_faults
from samebits.formats.tflite.writer.precision import in_float32
from samebits.formats.tflite.writer.recurrent import fuse_lstms
from samebits.formats.tflite.writer.sharing import without_repeats
from samebits.formats.tflite.writer.weights import KEEP_QUANTIZED, keep_blocks, with_float16_weights
from samebits.formats.tflite.writer.workarounds import (
    copy_before_overwriting,
    pass_constant_results,
)
from samebits.formats.writing import decompositions
from samebits.formats.writing.sizes import FreeShapes, with_wildcard
from samebits.ir import DType, Graph, Node, Op, Value
from samebits.ir.regions import all_nodes
from samebits.ir.rewrite import Rule, rewrite, with_formulas_as_nodes
from samebits.numerics.profiles import MICRO
from samebits.passes.layout import compose_reshapes
from samebits.passes.qdq import drop_annotation

# Rules make new constants that depend on sizes. One that is left after these rounds fixes them.
_FORMULA_ROUNDS = 2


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
    *,
    for_micro: bool = False,
    signatures: Sequence[SignatureKeys] = (),
    free: FreeShapes | None = None,
    float16_weights: bool = False,
) -> TfliteFile:
    """A file that means what `graph` does under the TFLite profiles.

    Args:
        graph: a model graph. Unless it is from a TFLite file, it must have been legalised.
        for_micro: avoid the forms that TFLite Micro runs wrongly, and refuse those that it lacks.
            Float layers then get float32 weights, since expanding smaller ones would take RAM.
        signatures: by default there is one, which calls each input and output by its name.
        free: needed if sizes vary.
        float16_weights: store as float16 the constants that it holds exactly. That is also done
            if the graph has the type.
    """
    float16_weights |= any(x.dtype is DType.FLOAT16 for n in all_nodes(graph) for x in n.inputs)
    graph = in_float32(fuse_lstms(checks.as_operators(graph), only_tanh=for_micro))
    graph = without_shuffles(fuse(graph, has_gelu=not for_micro))
    if for_micro:
        graph = _selected(without_micro_faults(graph), SELECT)
    else:
        graph = rewrite(graph, {tosa.Cast: [hybrid_product], tosa.WhileLoop: [unrolled]})
        first = {kind: [rule, *SELECT[kind]] for kind, rule in KEEP_QUANTIZED.items()}
        graph = rewrite(_selected(graph, SELECT | first), {Builtin: [keep_blocks]})
        graph = with_float16_weights(graph) if float16_weights else graph
    graph = rewrite(graph, {tosa.Reshape: [_reshape], tosa.ControlFlow: [pass_constant_results]})
    graph = rewrite(without_repeats(graph), {Builtin: [copy_before_overwriting]})
    _check_kernels(graph)
    if for_micro:
        check_for_micro(all_nodes(graph))
    file = TfliteBuilder(graph, signatures, free)
    return TfliteFile(file.pack(), graph, file.tensors, dict(file.operators.most_common()))


def _selected(graph: Graph, rules: Mapping[type[Op], Sequence[Rule]]) -> Graph:
    """Instruction selection. A constant that depends on a free size becomes operators too."""
    graph = rewrite(with_formulas_as_nodes(graph, tosa.annotate), rules)
    for _ in range(_FORMULA_ROUNDS):
        if (computed := with_formulas_as_nodes(graph, tosa.annotate)) is not graph:
            graph = rewrite(computed, rules)
    return graph


def _check_kernels(graph: Graph) -> None:
    refusals = Refusals()
    for node in all_nodes(graph):
        if not _has_kernel(node):
            operand = (node.inputs or node.outputs)[0].type.plain
            refusals.add(f"{node.op.name} of {operand} in TFLite", next(iter(node.sources), ""))
    refusals.check()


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
    return decompositions.lowered(y.node, MICRO)


SELECT[tosa.Reshape] = [compose_reshapes]
SELECT[tosa.Annotate] = [drop_annotation]
