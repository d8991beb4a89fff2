"""`run`: one run of a model, with a summary and a hash of each output."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from samebits.errors import InputError
from samebits.files import StrPath, check_not_an_input, write_file
from samebits.inputs.files import npz_bytes
from samebits.inputs.labels import Labels, fitted_labels
from samebits.ir import Array, TensorInfo
from samebits.loader import ModelSource, Source
from samebits.numerics.hashing import tensor_hash
from samebits.progress import Progress
from samebits.tools.first_run import first_run
from samebits.tools.public import public_function
from samebits.tools.reports import Block, Report, TextTable, json_object

if TYPE_CHECKING:
    from samebits.session.plan import Fallback

_TOP = 5
_OTHER_TENSOR_FILES = (".npy", ".pb", ".bin")


@dataclass(frozen=True)
class RankedClass:
    index: int
    score: float
    label: str


@dataclass(frozen=True)
class OutputSummary:
    """`top` has the best classes, if the output has a score for each label."""

    info: TensorInfo
    hash: str
    min: float
    max: float
    mean: float
    top: tuple[RankedClass, ...] = ()

    def to_json(self) -> dict[str, Any]:
        top = [{"class": x.index, "score": x.score, "label": x.label} for x in self.top]
        figures = {"hash": self.hash, "min": self.min, "max": self.max, "mean": self.mean}
        return json_object(self.info, figures, {"top": top} if top else None)


@dataclass(frozen=True)
class RunReport(Report):
    """The result of `samebits.run`. `arrays` are the outputs themselves, by name."""

    backend: str
    numerics: str
    floats: str
    outputs: tuple[OutputSummary, ...]
    arrays: Mapping[str, Array]
    fallbacks: tuple[Fallback, ...]
    warnings: tuple[str, ...]

    def to_json(self) -> dict[str, Any]:
        return json_object(
            backend=self.backend,
            numerics=self.numerics,
            floats=self.floats,
            outputs=[x.to_json() for x in self.outputs],
            fallback=self.fallbacks,
        )

    def lines(self) -> Iterator[Block]:
        yield TextTable(
            ["output", "type", ">min", ">max", ">mean", "hash"],
            (
                [
                    y.info.name,
                    f"{y.info.dtype.name}{list(y.info.shape or ())}",
                    *(f"{figure:.6g}" for figure in (y.min, y.max, y.mean)),
                    y.hash,
                ]
                for y in self.outputs
            ),
        )
        for top in (y.top for y in self.outputs if y.top):
            yield ""
            rows = ([x.index, f"{x.score:.4g}", x.label] for x in top)
            yield TextTable([">class", ">score", "label"], rows)


@public_function("running")
def run(
    model: ModelSource | Source,
    output: StrPath | None = None,
    *,
    inputs: Mapping[str, ArrayLike] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    constants: Mapping[str, ArrayLike] | None = None,
    state: Mapping[str, str] | None = None,
    signature: str | None = None,
    numerics: str | None = None,
    floats: str | None = None,
    backend: str = "cpu",
    threads: int | None = None,
    fallback: bool = False,
    seed: int = 0,
    labels: Labels = (),
    progress: Progress | None = None,
) -> RunReport:
    """Run `model` once, and summarise its outputs. To run it again and again, open a `Session`.

    Args:
        model: a path, or whatever else `Session` takes.
        output: an .npz file to save the outputs in.
        inputs: an array for each input. By default, seeded random data.
        shapes, constants, state, signature, numerics, floats, backend, threads, fallback, seed: as
            for `Session`.
        labels: the names of the classes in order, or a file that has one on each line.
        progress: called as `progress(activity, done, total)` while the work goes on.
    """
    source = Source.of(model, numerics, floats).for_signature(signature)
    if output is not None:
        label_files = [labels] if isinstance(labels, str | os.PathLike) else []
        check_not_an_input(output, [*source.files, *label_files])
        if os.fspath(output).lower().endswith(_OTHER_TENSOR_FILES):
            raise InputError(f"{output} would hold an .npz archive. End its name with .npz.")
    options = {"backend": backend, "threads": threads, "fallback": fallback, "seed": seed}
    session, _, results = first_run(
        source, inputs, shapes or {}, constants or {}, state or {}, **options
    )
    arrays = {name: _as_array(y) for name, y in results.items()}
    names = fitted_labels(labels, [y.size for y in arrays.values()])
    summaries, warnings = [], []
    for info in session.outputs:
        summary = _summary(info, y := arrays[info.name])
        if names and y.size == len(names) and np.isnan(summary.max):
            warnings.append(f"output {info.name!r} holds NaN, so its classes have no order.")
        elif names and y.size == len(names):
            summary = replace(summary, top=_best_classes(info, y, names))
        summaries.append(summary)
    if output is not None:
        write_file(output, npz_bytes(arrays))
    arithmetic = source.profile.name, source.floats
    return RunReport(
        backend, *arithmetic, tuple(summaries), arrays, session.fallbacks, tuple(warnings)
    )


def _as_array(y: Any) -> Array:
    """A fallback may give strings, sequences and maps, which are shown and saved as text."""
    if isinstance(y, np.ndarray):
        return y.astype(str) if y.dtype == object else y
    return np.array(
        [str(item.tolist() if isinstance(item, np.ndarray) else item) for item in y or ()], str
    )


def _summary(info: TensorInfo, y: Array) -> OutputSummary:
    values = y.astype(np.float64) if y.size and y.dtype.kind != "U" else np.array(np.nan)
    with np.errstate(all="ignore"):
        figures = float(values.min()), float(values.max()), float(values.mean())
    return OutputSummary(replace(info, shape=y.shape), tensor_hash(y), *figures)


def _best_classes(info: TensorInfo, y: Array, labels: Sequence[str]) -> tuple[RankedClass, ...]:
    scores = y.astype(np.float64).ravel()
    if (q := info.quantization) and q.axis is None:
        scores = (scores - q.zero_point) * q.scale
    best = np.argsort(-scores, kind="stable")[:_TOP].tolist()
    return tuple(RankedClass(at, float(scores[at]), labels[at]) for at in best)
