"""Results that TFLite's runtimes fill only in part, leaving old memory in the rest."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from flatbuffers import flexbuffers

from samebits.content import Content
from samebits.formats.tflite.schema import schema
from samebits.ir import Array


@dataclass(frozen=True)
class Detections:
    """The tensors of one TFLite_Detection_PostProcess, by index. `count` holds their number."""

    lists: tuple[int, ...]
    count: int
    rows_each: int

    def blank(self, tensors: Mapping[int, Array]) -> None:
        """Put zeros after the last detection, as samebits does."""
        if self.count in tensors:
            for index in tensors.keys() & self.lists:
                tensors[index][:, int(tensors[self.count].item()) * self.rows_each :] = 0


def detections_in(content: Content) -> Iterator[Detections]:
    model = schema.Model.GetRootAs(content)
    codes = [model.OperatorCodes(at).CustomCode() for at in range(model.OperatorCodesLength())]
    graph = model.Subgraphs(0)
    for operator in map(graph.Operators, range(graph.OperatorsLength())):
        if codes[operator.OpcodeIndex()] == b"TFLite_Detection_PostProcess":
            options = flexbuffers.Loads(operator.CustomOptionsAsNumpy().tobytes())
            each = 1 if options.get("use_regular_nms") else options.get("max_classes_per_detection")
            *lists, count = operator.OutputsAsNumpy().tolist()
            yield Detections(tuple(lists), count, int(each or 1))
