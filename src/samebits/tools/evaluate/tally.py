"""Running the models on a chunk of samples, and counting. Counts merge exactly, in any order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from samebits.errors import BackendError, InputError
from samebits.errors.advice import advice
from samebits.inputs.images import Preprocessing
from samebits.inputs.samples import InputBuilder, Sample, Unreadable, sharing_image_size
from samebits.ir import Array, TensorInfo, kind_of
from samebits.loader import Source
from samebits.numerics.hashing import tensor_hash
from samebits.tools.evaluate.deviation import Deviation
from samebits.tools.evaluate.sample_runner import RejectedFeedError, SampleRunner

WORST = 5


@dataclass(frozen=True)
class EvaluatedModel:
    """`inputs` are those that the data must fill. The outputs that are `fed_back` do not count."""

    name: str
    source: Source
    runner: str
    inputs: Sequence[TensorInfo]
    constants: Mapping[str, Array]
    first_state: Mapping[str, Array]
    fed_back: Container[str]


@dataclass(frozen=True)
class Disagreement:
    index: int
    name: str
    flipped: bool
    deviation: Deviation

    @property
    def rank(self) -> tuple[bool, float, int]:
        return not self.flipped, -self.deviation.largest, self.index


@dataclass
class Tally:
    """One model's figures. All but the first are compared with the first.

    `counts` has: labelled, correct, with_nan, ranked (both models are classifiers), flips and
    identical. `bad_label` describes the first sample whose label is no class.
    """

    counts: Counter[str] = field(default_factory=Counter)
    classes: int = 0
    deviations: dict[str, Deviation] = field(default_factory=dict)
    worst: list[Disagreement] = field(default_factory=list)
    bad_label: tuple[int, str, int] | None = None

    def merge(self, other: Tally) -> None:
        self.counts.update(other.counts)
        self.classes = max(self.classes, other.classes)
        for name, deviation in other.deviations.items():
            self.deviations[name] = self.deviations.get(name, Deviation()) + deviation
        self.worst = sorted(self.worst + other.worst, key=lambda x: x.rank)[:WORST]
        self.bad_label = min(filter(None, (self.bad_label, other.bad_label)), default=None)


@dataclass(frozen=True)
class EvaluationTask:
    """Gives, for a chunk: its length, its unreadable samples, and a tally for each model."""

    evaluated: Sequence[EvaluatedModel]
    preprocessing: Preprocessing
    shapes: Mapping[str, Sequence[int]]

    def builders(self) -> list[InputBuilder]:
        builders = [
            InputBuilder(x.source.model, x.inputs, self.preprocessing) for x in self.evaluated
        ]
        return sharing_image_size(builders, self.shapes)

    def start(self) -> Callable[[Sequence[Sample]], tuple[int, list[Unreadable], list[Tally]]]:
        runners = [SampleRunner(x.source, x.runner, x.constants) for x in self.evaluated]
        models = [runner.source.model for runner in runners]
        builders = self.builders()

        def work(chunk: Sequence[Sample]) -> tuple[int, list[Unreadable], list[Tally]]:
            samples, feeds, unreadable = [], [], []
            for sample in chunk:
                try:
                    feeds.append([builder(sample) for builder in builders])
                    samples.append(sample)
                except InputError as error:
                    unreadable.append(Unreadable.of(sample, error))
            tallies, first = [Tally() for _ in runners], list[_Prediction]()
            for at, (runner, tally) in enumerate(zip(runners, tallies)):
                state, fed_back = self.evaluated[at].first_state, self.evaluated[at].fed_back
                try:
                    results = runner.run([{**feed[at], **state} for feed in feeds])
                except BackendError as error:
                    raise BackendError(f"{self.evaluated[at].name}: {error}") from None
                except RejectedFeedError as error:
                    raise InputError(
                        f"{self.evaluated[at].name} cannot take {samples[error.args[0]].name}: "
                        f"{error.args[1]} Correct that sample, or leave it out."
                    ) from None
                predictions = [_Prediction(models[at].outputs, each, fed_back) for each in results]
                first = first or predictions
                for sample, prediction, expected in zip(samples, predictions, first):
                    tally.merge(prediction.scored(sample))
                    if at:
                        tally.merge(prediction.compared(expected, sample, self.evaluated[at].name))
            return len(chunk), unreadable, tallies

        return work


class _Prediction:
    """One model's outputs for one sample, dequantised."""

    def __init__(
        self, infos: Sequence[TensorInfo], outputs: Sequence[Array], hidden: Container[str]
    ):
        pairs = ((x, y) for x, y in zip(infos, outputs) if x.name not in hidden)
        self.outputs = {x.name: x.quantization.real(y) if x.quantization else y for x, y in pairs}
        self.classes, self.top = _top_class(next(iter(self.outputs.values())))

    def scored(self, sample: Sample) -> Tally:
        with_nan = any(kind_of(y.dtype) == "f" and np.isnan(y).any() for y in self.outputs.values())
        tally = Tally(Counter(with_nan=int(with_nan)), self.classes or 0)
        if sample.label is not None and self.classes is not None:
            tally.counts.update(labelled=1, correct=int(self.top == sample.label))
            if self.classes and not 0 <= sample.label < self.classes:
                tally.bad_label = sample.index, sample.name, sample.label
        return tally

    def compared(self, expected: _Prediction, sample: Sample, model: str) -> Tally:
        """Outputs pair up by name if both models have the same names, and else by position."""
        names = expected.outputs if expected.outputs.keys() == self.outputs.keys() else self.outputs
        found, wanted = ([self.outputs[name] for name in names], list(expected.outputs.values()))
        shapes = [[list(y.squeeze().shape) for y in side] for side in (found, wanted)]
        if shapes[0] != shapes[1]:
            raise InputError(
                f"{model} has outputs of shapes {shapes[0]}, and the first model {shapes[1]}. "
                + advice(
                    "give both the same input sizes with --shape",
                    "evaluate each alone",
                    "compare them with `samebits diff`",
                )
            )
        deviations = dict(zip(expected.outputs, map(Deviation.of, found, wanted)))
        identical = all(map(_identical, found, wanted))
        classes, top = _top_class(found[0])
        ranked = classes is not None and expected.classes is not None
        flipped = ranked and top != expected.top
        counts = Counter(ranked=int(ranked), flips=int(flipped), identical=int(identical))
        total = sum(deviations.values(), Deviation())
        worst = [] if identical else [Disagreement(sample.index, sample.name, flipped, total)]
        return Tally(counts, 0, deviations, worst)


def _identical(a: Array, b: Array) -> bool:
    if a.dtype == b.dtype:
        return tensor_hash(a.ravel()) == tensor_hash(b.ravel())
    return np.array_equal(a.ravel(), b.ravel(), equal_nan=True)


def _top_class(y: Array) -> tuple[int | None, int | None]:
    """The number of classes in a vector of scores, and the best one, which is None after a NaN.

    A single integer is the class itself. The number of classes is then unknown, and given as 0.
    """
    if y.size == 1 and kind_of(y.dtype) != "f":
        return 0, int(y.item())
    if y.size < 2 or y.size not in y.shape:
        return None, None
    return y.size, None if kind_of(y.dtype) == "f" and np.isnan(y).any() else int(y.argmax())
