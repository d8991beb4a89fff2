"""What the editors of both formats share: the list of faults, and the rule for a fault's place.

A fault's place is the edited nodes with their outputs, and the nodes that a runtime would fuse
after them: as long as a result has one reader, and that reader only quantises it, casts it, moves
it, applies an activation or combines it with a constant. An edit to a constant belongs to the nodes
that read it. A fault inside a spelled-out layer, such as a normalisation, says where that ends.
"""

from collections.abc import Callable
from dataclasses import dataclass

FAULTS = {}

# Operators of both formats, in lower case and without underscores.
MOVES = (
    "quantize dequantize quantizelinear dequantizelinear cast identity reshape transpose flatten"
)
ACTIVATIONS = "relu relu6 relu0to1 clip leakyrelu prelu elu gelu sigmoid logistic tanh hardswish"
FUSED = {*MOVES.split(), *ACTIVATIONS.split(), "squeeze", "unsqueeze", "hardsigmoid"}
FUSED_WITH_CONSTANTS = {"add", "sub", "mul", "div", "batchnormalization", "qlinearleakyrelu"}


@dataclass(frozen=True)
class Fault:
    pair: str
    edit: Callable
    needs_input: bool  # it is a fault only for inputs like the real ones


def fault(pair, needs_input=False):
    def register(edit):
        FAULTS[edit.__name__] = Fault(pair, edit, needs_input)
        return edit

    return register


class Editor:
    """A format gives `nodes`, `operator`, `inputs`, `outputs`, `is_stored` and `names`."""

    def __init__(self):
        self.edited, self.other_names = [], set()

    def find(self, operator, index=0):
        return [node for node in self.nodes if self.operator(node) == operator][index]

    def producer(self, tensor):
        return next((node for node in self.nodes if tensor in self.outputs(node)), None)

    def readers(self, tensor):
        return [node for node in self.nodes if tensor in self.inputs(node)]

    def is_constant(self, tensor):
        if self.is_stored(tensor):
            return True
        node = self.producer(tensor)
        inputs = self.inputs(node) if node else []
        return bool(inputs) and all(map(self.is_constant, inputs))

    def mark(self, *nodes):
        self.edited += nodes

    def layer_ends_at(self, last):
        """Adds the nodes between the edited ones and `last`."""
        reached = {tensor for node in self.edited for tensor in self.outputs(node)}
        between = []
        for node in self.nodes:
            if reached.intersection(self.inputs(node)):
                reached.update(self.outputs(node))
                between.append(node)
        needed = set(self.outputs(last))
        for node in reversed(between):
            if needed.intersection(self.outputs(node)):
                needed.update(self.inputs(node))
                self.mark(node)

    def group(self, node):
        yield node
        for tensor in self.outputs(node)[:1]:
            readers = self.readers(tensor)
            if self.is_constant(tensor):
                for reader in readers:
                    yield from self.group(reader)
            elif len(readers) == 1 and self.fuses(readers[0], tensor):
                yield from self.group(readers[0])

    def fuses(self, node, tensor):
        operator = self.operator(node).lower().replace("_", "")
        others = [other for other in self.inputs(node) if other != tensor]
        return operator in FUSED or (
            operator in FUSED_WITH_CONSTANTS and all(map(self.is_constant, others))
        )

    def place(self):
        nodes = [member for node in self.edited for member in self.group(node)]
        return sorted(self.other_names.union(*map(self.names, nodes)) - {""})
