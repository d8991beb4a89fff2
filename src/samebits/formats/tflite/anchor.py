"""Places in a file that LiteRT's tensors point to, by which a delegate finds the file."""

from __future__ import annotations

from samebits.content import Content
from samebits.formats.hosted import Anchor
from samebits.formats.tflite.schema import schema

_TENSOR_NAME, _BUFFER_DATA = 10, 4  # the fields' places in their tables' vtables


def anchors_of(content: Content) -> list[Anchor]:
    """A name and a constant, since LiteRT may replace either.

    It copies a constant that is not aligned, and has an option that renames inputs and outputs.
    """
    file = schema.Model.GetRootAs(content, 0)
    graph, names, constants = file.Subgraphs(0), [], []
    for index in range(graph.TensorsLength()):
        tensor, data = graph.Tensors(index), 0
        if 0 < tensor.Buffer() < file.BuffersLength():
            buffer = file.Buffers(tensor.Buffer())
            field = buffer.DataLength() and buffer._tab.Offset(_BUFFER_DATA)
            data = buffer._tab.Vector(field) if field else buffer.Offset()
        if data > 1:
            constants.append(Anchor(index, False, data))
        if field := tensor._tab.Offset(_TENSOR_NAME):
            names.append(Anchor(index, True, tensor._tab.Vector(field)))
    # The best name is a constant's, which is never replaced. The best constant is the most aligned.
    weights = {x.tensor for x in constants}
    names.sort(key=lambda x: x.tensor in weights)
    constants.sort(key=lambda x: x.offset & -x.offset)
    return names[-1:] + constants[-1:]
