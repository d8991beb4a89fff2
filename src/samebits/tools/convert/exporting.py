"""What the module for an output format is given, and what it gives back."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from samebits.content import Content
from samebits.formats.writing.state import StatePair
from samebits.ir import Array, Graph
from samebits.loader import Source
from samebits.tools.convert.free_sizes import FreeSizes
from samebits.tools.convert.interface import InterfaceChange
from samebits.tools.convert.report import Verification


@dataclass(frozen=True)
class ExportRequest:
    """A model to export.

    Attributes:
        graph: its model graph, with the inputs and outputs that the file is to have.
        interface: how those differ from the source's own.
        samples: inputs to verify on, as the source takes them, frozen ones included.
        target: the runtime or device that the user named, if any.
        free: the sizes that vary in `graph`, if any do.
    """

    source: Source
    graph: Graph
    interface: InterfaceChange
    samples: Sequence[Mapping[str, Array]]
    target: str | None
    free: FreeSizes | None = None

    def runs(self) -> tuple[list[dict[str, Array]], list[dict[str, Array]]]:
        """The samples as the source takes them, and as the converted model does."""
        pairs = list(map(self.interface.feeds, self.samples))
        return [source for source, _ in pairs], [converted for _, converted in pairs]


@dataclass(frozen=True)
class ExportResult:
    """A file and its verification, passed or not. `ConversionReport` describes the fields."""

    content: Content
    operators: Mapping[str, int]
    verification: Verification
    float_parts: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()
    state: tuple[StatePair, ...] = ()


Exporter = Callable[[ExportRequest], ExportResult]
"""It reports what it cannot keep exact through `passes.approximations.approximated`."""
