"""`evaluate` from start to end: open the models and the data, share out the work, and report."""

from __future__ import annotations

import hashlib
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from numpy.typing import ArrayLike

from samebits.errors import InputError
from samebits.errors.advice import advice
from samebits.files import StrPath, make_folder, write_file
from samebits.inputs.checking import by_input_name, checked_constants, unfrozen_inputs
from samebits.inputs.datasets import Data, DataSet, open_data
from samebits.inputs.files import npz_bytes
from samebits.inputs.images import Preprocessing
from samebits.inputs.labels import Labels, fitted_labels, label_names
from samebits.inputs.samples import InputBuilder, Unreadable, advising_image_size
from samebits.inputs.state import StatePair, state_pairs_of, zero_state
from samebits.loader import ModelSource, Source
from samebits.progress import Progress, activity
from samebits.runners import runner_named, split_runner
from samebits.session.first_state import first_shapes_for
from samebits.tools.evaluate.report import Agreement, EvaluationReport, ModelResult, WorstSample
from samebits.tools.evaluate.tally import EvaluatedModel, EvaluationTask, Tally
from samebits.tools.public import public_function
from samebits.tools.workers import Workers, open_workers

T = TypeVar("T")

_SHOWN_CLASSES = 20


@public_function("evaluating")
def evaluate(
    models: ModelSource | Sequence[ModelSource],
    data: Data,
    *,
    preprocessing: Preprocessing | None = None,
    labels: Labels = (),
    shapes: Mapping[str, Sequence[int]] | None = None,
    constants: Mapping[str, ArrayLike] | None = None,
    state: Mapping[str, str] | None = None,
    signature: str | None = None,
    numerics: str | None = None,
    floats: str | None = None,
    save_worst: StrPath | None = None,
    jobs: int = 1,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> EvaluationReport:
    """Run each of `models` on `data`, and compare the others with the first.

    Args:
        models: paths, each of which may end in `@RUNNER`, or models in memory, as for `Session`.
            A bare `@RUNNER` stands for the model before it.
        data: an .npz, a folder, or a dict of arrays with one row for each sample.
        preprocessing: how images and arrays of pixels become inputs.
        labels: the classes in order, or a file that has one on each line. They number the classes
            that `data` gives by name.
        shapes: sizes for inputs with symbolic dimensions, to which images are resized.
        constants: values for inputs that the data does not hold.
        state: as for `Session`, in each model that has such inputs. Every sample starts from the
            first state, and the outputs that hold the next one are not compared.
        signature: the TFLite signature to run, in each model that has several.
        numerics, floats: as for `Session`, for samebits' own runners.
        save_worst: a folder for the samples on which the models differ most, as inputs for `diff`.
        jobs: how many local processes share the work. The figures do not depend on it.
        scheduler: the address of a Dask scheduler, whose workers then do the work.
        progress: called as `progress(activity, done, total)` while the work goes on.
    """
    is_one = isinstance(models, str | bytes | bytearray | memoryview)
    arguments: list[Any] = list(models) if isinstance(models, Sequence) and not is_one else [models]
    if not arguments:
        raise InputError("there is no model to evaluate. Pass at least one.")
    opened, runners = zip(*_opened(arguments, numerics, floats))
    sources = _for_signature(opened, signature)
    names = {name for x in sources for name in x.model.input_names}
    shapes, constants = shapes or {}, constants or {}
    preprocessing = preprocessing or Preprocessing()
    if unknown := {key: None for key in (*shapes, *constants) if key not in names}:
        by_input_name(sources[0].model, unknown)  # raises the error for an unknown input
    pairs = state_pairs_of([x.model for x in sources], state or {}, constants)
    evaluated = [
        evaluated_model(source, runner, shapes, constants, own)
        for source, runner, own in zip(sources, runners, pairs)
    ]
    if isinstance(labels, str | os.PathLike):
        declared = sources[0].model.outputs[0].shape or ()
        classes = math.prod(size for size in declared if isinstance(size, int))
        labels = fitted_labels(labels, [classes] if classes > 1 else [])
    labels = label_names(labels)
    dataset = open_data(data, names, labels)

    task = EvaluationTask(evaluated, preprocessing, shapes)
    builder = task.builders()[0]
    with open_workers(jobs, scheduler) as workers:
        tallies, unreadable = tallied(task, builder, dataset, workers)
    samples = dataset.count - len(unreadable)

    saved = {}
    if save_worst is not None:
        worst = {x.index for tally in tallies for x in tally.worst}
        saved = _save(dataset, worst, builder, Path(save_worst))
    reasons = [_why_not_scored(dataset, labels, tally) for tally in tallies]
    results = tuple(
        ModelResult(
            model.name,
            model.runner,
            tally.counts["correct"] if tally.counts["labelled"] and not why else None,
            tally.counts["labelled"],
            _agreement(tally, samples, saved) if position else None,
            tally.counts["with_nan"],
        )
        for position, (model, tally, why) in enumerate(zip(evaluated, tallies, reasons))
    )
    notices = [*dataset.notices, *builder.notices(dataset.samples())]
    if save_worst is not None and len(evaluated) == 1:
        notices.append("no sample was saved, since the worst are those on which two models differ.")
    if dataset.classes and any(x.labelled for x in results):
        notices.append(_numbering(dataset.classes))
    notices += (f"there is no accuracy, since {why}" for why in dict.fromkeys(reasons) if why)
    notices += (
        f"{x.model}@{x.runner} gives NaN for {x.with_nan} sample(s). Scores with NaN name no class."
        for x in results
        if x.with_nan
    )
    choices = {"signature": signature, "numerics": numerics, "floats": floats}
    options = [f"--{name}={value}" for name, value in choices.items() if value]
    options += (f"--const={x}={json.dumps(y.tolist())}" for x, y in evaluated[0].constants.items())
    left_out, folders = tuple(sorted(unreadable)), tuple(dataset.classes)
    return EvaluationReport(samples, results, left_out, tuple(notices), folders, tuple(options))


def _opened(
    models: Sequence[ModelSource], numerics: str | None, floats: str | None
) -> Iterator[tuple[Source, str | None]]:
    """Each model, with the runner that it names."""
    source: Source | None = None
    for model in models:
        runner = None
        if source and isinstance(model, str) and model[:1] == "@" and not Path(model).exists():
            runner = model[1:]
        else:
            if isinstance(model, str | os.PathLike):
                model, runner = split_runner(model)
            source = Source.of(model, numerics, floats)
        yield source, runner


def _for_signature(sources: Sequence[Source], key: str | None) -> list[Source]:
    """A file with a single graph may stand for any signature of the others."""
    several = [x for x in sources if x.model.other_signatures] or sources[:1]
    return [x.with_signature_first(key) if x in several else x for x in sources]


def tallied(
    task: EvaluationTask, builder: InputBuilder, dataset: DataSet, workers: Workers
) -> tuple[list[Tally], list[Unreadable]]:
    """Each model's figures, and the samples that were left out. `builder` is the first model's."""
    builder.warn_of_large_images(dataset.samples())
    tallies, unreadable = [Tally() for _ in task.evaluated], list[Unreadable]()
    with (
        activity("running the samples", dataset.count) as advance,
        advising_image_size(builder, dataset.samples()),
    ):
        for count, left_out, parts in workers.map(task, dataset.chunks(workers.count)):
            unreadable += left_out
            for tally, part in zip(tallies, parts):
                tally.merge(part)
            advance(count)
    if len(unreadable) == dataset.count:
        raise min(unreadable).no_sample_error()
    return tallies, unreadable


def evaluated_model(
    source: Source,
    runner_name: str | None,
    shapes: Mapping[str, Sequence[int]],
    constants: Mapping[str, ArrayLike],
    pairs: Sequence[StatePair] = (),
) -> EvaluatedModel:
    model, runner = source.model, runner_named(runner_name, source.model.format)
    runner.check_installed()

    def own(given: Mapping[str, T]) -> dict[str, T]:
        return by_input_name(model, {k: x for k, x in given.items() if k in model.input_names})

    frozen = checked_constants(model, own(constants))
    inputs = unfrozen_inputs(model, own(shapes), {*frozen, *(x.name for x, _ in pairs)})
    sizes = first_shapes_for(source, pairs, inputs, own(shapes), frozen)
    return EvaluatedModel(
        str(source.path or f"the {model.format} model"),
        source.self_contained(),
        runner.name,
        inputs,
        frozen,
        {x.name: zero_state(x, sizes[x.name]) for x, _ in pairs},
        {y.name for _, y in pairs},
    )


def _save(
    dataset: DataSet, indices: set[int], builder: InputBuilder, folder: Path
) -> dict[int, Path]:
    """Files are named after their contents, so that none replaces another.

    They are copies of data that may be confidential, so only this user can read them.
    """
    paths = {}
    for sample in dataset.samples(indices) if indices else ():
        make_folder(folder, private=True)
        content = npz_bytes(builder(sample))
        name = f"sample-{sample.index}-{hashlib.sha256(content).hexdigest()[:8]}.npz"
        paths[sample.index] = folder / name
        write_file(folder / name, content, private=True)
    return paths


def _agreement(tally: Tally, samples: int, saved: Mapping[int, Path]) -> Agreement:
    return Agreement(
        tally.counts["identical"],
        samples - tally.counts["identical"],
        tally.counts["flips"] if tally.counts["ranked"] else None,
        max(x.largest for x in tally.deviations.values()),
        {name: x.sqnr for name, x in tally.deviations.items()},
        tuple(
            WorstSample(x.index, x.name, x.flipped, x.deviation.largest, saved.get(x.index))
            for x in tally.worst
        ),
    )


def _why_not_scored(dataset: DataSet, labels: Sequence[str], tally: Tally) -> str | None:
    """Why the labels cannot be the model's classes, so that an accuracy would be wrong."""
    if not (tally.classes and tally.counts["labelled"]):
        return None
    model = f"the model has {tally.classes} classes"
    if len(dataset.classes) not in (0, tally.classes):
        return (
            f"{model}, which the sorted order of {len(dataset.classes)} folders cannot number. "
            + advice("name the folders by number", "pass --labels")
        )
    if len(labels) not in (0, tally.classes):
        return f"{model}, but {len(labels)} labels were given. Give one for each class."
    if tally.bad_label:
        _, name, label = tally.bad_label
        return f"{model}, but {name} has the label {label}. Number the classes from 0."
    return None


def _numbering(classes: Sequence[str]) -> str:
    shown = [f"{number} {name!r}" for number, name in enumerate(classes)]
    if len(shown) > _SHOWN_CLASSES:
        shown[_SHOWN_CLASSES - 2 : -1] = ["..."]
    return f"the folders were numbered in sorted order: {', '.join(shown)}. " + advice(
        "for another order, pass --labels"
    )
