"""One file of a dump: its possible readings, and how near each is to the expected values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from samebits.ir import Array, TensorType, Value
from samebits.tools.diagnose.capture.dumps import forms
from samebits.tools.diagnose.capture.dumps.files import DumpFile
from samebits.tools.diagnose.capture.dumps.forms import FileReading
from samebits.tools.diagnose.graph.subgraphs import Subgraph
from samebits.tools.diagnose.measures import rms

_SAMPLES = 1024
LARGEST_HALF = float(np.finfo(np.float16).max)


@dataclass(eq=False)
class DumpedTensor:
    """A file, and the values that hold its tensor. `fitting` are its readings that agree."""

    name: str
    file: DumpFile
    values: Sequence[Value]
    tensor: TensorType
    source: Subgraph | None = None
    fitting: list[FileReading] = field(default_factory=list)
    votes: set[object] = field(default_factory=set)  # the traits of those, for the other files

    def __post_init__(self) -> None:
        self.readings = forms.readings(self.file, self.tensor)
        self.chosen = self.readings[0]
        size, generator = self.tensor.size, np.random.default_rng(0)
        positions = generator.integers(size, size=_SAMPLES) if size > _SAMPLES else np.arange(size)
        self.positions = positions
        self.samples = {x: x.stored(positions) for x in self.readings} if size else {}

    def alike(self, reading: FileReading) -> list[FileReading]:
        sample = self.samples[reading].tobytes()
        return [x for x in self.readings if self.samples[x].tobytes() == sample]

    @property
    def is_settled(self) -> bool:
        """Whether there is nothing to choose."""
        return not self.samples or len(self.alike(self.chosen)) == len(self.readings)

    @property
    def is_narrow(self) -> bool:
        """Whether it has fewer bytes than the model's type needs."""
        return self.chosen.array.nbytes < self.tensor.nbytes

    def errors(self, expected: Array) -> dict[FileReading, float]:
        wanted = _bounded(expected.flat[self.positions])
        spread = float(wanted.std()) or rms(wanted) or 1
        return {x: rms(_bounded(found) - wanted) / spread for x, found in self.samples.items()}

    def traits(self, reading: FileReading) -> tuple[object, object]:
        return reading.layout, (self.tensor.dtype, reading.number)


def _bounded(values: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return np.clip(np.nan_to_num(values.astype(np.float64)), -LARGEST_HALF, LARGEST_HALF)
