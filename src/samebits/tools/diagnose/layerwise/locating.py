"""Finding each file's names for a layer, even if one file has lost it or spells it otherwise."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from samebits import layers, tosa
from samebits.ir import Value
from samebits.tools.diagnose.graph.node_matching import matching_node
from samebits.tools.diagnose.graph.nodes import EditableNode
from samebits.tools.diagnose.graph.pairs import LayerPair
from samebits.tools.diagnose.graph.subgraphs import Subgraph, tensor_name
from samebits.tools.diagnose.layerwise.parameter_table import side_by_side
from samebits.tools.diagnose.report.records import Finding

_RELAYOUT = tosa.Reshape | tosa.Transpose | tosa.Annotate
_MAX_INSTEAD = 4  # nodes that one file has in place of one of the other's


def _own_nodes(mine: Subgraph, theirs: Subgraph) -> list[EditableNode]:
    """The few nodes that only this file's layer has, which may well be what is wrong with it."""
    names = {x.op.name for x in theirs.nodes}
    own = [x for x in mine.nodes if x.relabels or (x.computes and x.op.name not in names)]
    return own if len(own) <= _MAX_INSTEAD else [x for x in own if x.relabels]


def _names(
    subgraph: Subgraph, place: EditableNode | Value | None, more: Sequence[EditableNode]
) -> tuple[str | None, str | None]:
    """The file's names for a tensor or a node's result, and for that node and `more`."""
    if place is None:
        return tensor_name(subgraph.inputs[0] if subgraph.inputs else subgraph.output), None
    if isinstance(place, Value):
        name, node = tensor_name(place), place.node
    else:
        node = place.original
        value = subgraph.output if subgraph.output in node.outputs else place.output
        if place.body:  # its first result may be a counter
            value = next((y for y in node.outputs if y.dtype.is_float), value)
        name = tensor_name(value, subgraph)
    nodes = sorted(filter(None, {node, *(x.original for x in more)}), key=lambda x: x.serial)
    return name, ", ".join(dict.fromkeys(source for x in nodes for source in x.sources)) or None


def _source(finding: Finding, node: EditableNode | None) -> dict[str, str]:
    """A layer may hold a batch norm and an activation too. The cause says which part is meant."""
    lines = node.source_lines if node else {}
    names = list(lines)
    if node and node.batch_norm and "batchnorm" in finding.explanation.lower().replace(" ", ""):
        names = [name for name in names if name == node.batch_norm.node] or names
    elif node and node.activation != layers.UNBOUNDED and names[1:]:
        names = names[-1:] if finding.cause == "activation" else names[:-1]
    return {name: lines[name] for name in names}


def _is_factor(node: EditableNode) -> bool:
    return node.op.name in ("Mul", "Div")


def _in_its_place(node: EditableNode, pair: LayerPair) -> EditableNode | None:
    """The node that B has in place of A's `node`, if it has not lost it."""
    mine, theirs = pair.a, pair.b
    if match := matching_node(node, mine, theirs):
        return theirs.outermost(match)
    if node.is_recurrent or node.is_linear:  # the other file may spell a recurrent layer out
        cells = [x for x in theirs.nodes if x.is_recurrent or x.feeds_gates]
        if cells and any(x.is_recurrent for x in mine.nodes):
            return cells[0]
    anchors = [x.original for x in mine.anchors]
    if node.original in anchors and len(anchors) == len(theirs.anchors):
        return theirs.anchors[anchors.index(node.original)]
    unmatched = [x for x in theirs.nodes if not matching_node(x, theirs, mine)]
    if node.is_linear:  # the other file may pack several into one, or split one and join the parts
        size = node.inputs[1].type.size
        larger = (x for x in unmatched if x.is_linear and x.inputs[1].type.size >= size)
        joins = (
            x for x in unmatched if x.op.name == "CONCAT" and x.output.shape == node.output.shape
        )
        if found := next(larger, None) or next(joins, None):
            return found
    if node.is_affine:  # a divisor may have become a factor
        alike = [x for x in unmatched if x.is_affine and _is_factor(x) == _is_factor(node)]
        if len(alike) == 1:
            return alike[0]
    telling = (x for x in theirs.nodes if not (x.only_rounds or isinstance(x.op, _RELAYOUT)))
    own = [x for x in telling if x.output.dtype.is_float is node.output.dtype.is_float]
    if others := [x for x in own if x.op.name not in {y.op.name for y in mine.nodes}]:
        in_file = {source for x in others for source in x.original.sources or [x]}
        if not node.is_recurrent and len(in_file) <= _MAX_INSTEAD:
            return others[-1]
    return None


def _before_gap(node: EditableNode, pair: LayerPair) -> EditableNode | Value:
    """The node or the tensor of B after which A's `node` is missing."""
    mine, theirs = pair.a, pair.b
    producers = {y: x for x in mine.nodes for y in x.original.outputs}
    shared = {link.a: link.b for link in pair.inputs if link.b in theirs.inputs}
    pending = [] if node.is_linear or node.is_recurrent else list(node.variables)
    for x in pending:
        if x in shared and (theirs.anchors or not theirs.main):
            return shared[x]
        if before := producers.get(x):
            if before.computes and (match := matching_node(before, mine, theirs)):
                return theirs.outermost(match)
            pending += (y for y in before.variables if y not in pending)
    return theirs.main or theirs.output


def _after_gap(node: EditableNode, pair: LayerPair) -> list[EditableNode]:
    """The node of B that should have read what A's `node` gives, if it is in this layer."""
    reached = {node.output}
    for later in (x for x in pair.a.nodes if not reached.isdisjoint(x.inputs)):
        if later.computes and (match := matching_node(later, pair.a, pair.b)):
            return [pair.b.outermost(match)]
        reached.add(later.output)
    return []


def located(finding: Finding, pair: LayerPair, node: EditableNode | None = None) -> Finding:
    """`finding` with both files' names for `node`, or by default for the pair's main node."""
    places: list[EditableNode | Value | None] = [pair.a.main, pair.b.main]
    more = [_own_nodes(x.a, x.b) if finding.fault else [] for x in (pair, pair.swapped)]
    for side, view in enumerate((pair, pair.swapped)):
        if node and view.a.contains(node):
            places[side] = outer = view.a.outermost(node)
            found = _in_its_place(outer, view) if view.b is not view.a else outer
            readers = [] if found else _after_gap(outer, view)
            if readers and outer.is_view:  # it is the reader that gets a wrong operand
                found = readers[0]
            places[1 - side] = found or _before_gap(outer, view)
            more[1 - side] += readers
            break
    (a_tensor, a_layer), (b_tensor, b_layer) = map(_names, (pair.a, pair.b), places, more)
    a_node, b_node = (x if isinstance(x, EditableNode) else None for x in places)
    named = a_node or b_node
    table = side_by_side(pair.a, a_node, pair.b, b_node) if finding.fault else ()
    return replace(
        finding,
        a_tensor=a_tensor,
        b_tensor=b_tensor,
        a_layer=a_layer,
        b_layer=b_layer,
        a_source=_source(finding, a_node),
        b_source=_source(finding, b_node),
        operator=named.op.name if named else None,
        parameters=table,
    )
