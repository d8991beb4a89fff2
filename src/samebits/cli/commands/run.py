from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Option

from samebits.cli import display
from samebits.cli.options import (
    Backend,
    Floats,
    InputOptions,
    Json,
    ModelPath,
    Numerics,
    Signature,
    StatePairs,
    Threads,
    with_option_groups,
)
from samebits.files import check_not_an_input, write_file
from samebits.inputs.accepted import run_on_accepted
from samebits.inputs.checking import by_input_name
from samebits.inputs.files import npz_bytes
from samebits.inputs.labels import read_labels
from samebits.inputs.state import parse_state
from samebits.ir import Array, TensorInfo
from samebits.loader import Source
from samebits.numerics.hashing import tensor_hash
from samebits.progress import activity
from samebits.session import Session

_TOP = 5


@with_option_groups
def run(
    model: ModelPath,
    inputs: InputOptions,
    backend: Backend = "cpu",
    numerics: Numerics = None,
    floats: Floats = None,
    signature: Signature = None,
    threads: Threads = None,
    state: StatePairs = None,
    fallback: Annotated[
        bool, Option("--fallback", help="Run unsupported nodes in ONNX Runtime or LiteRT.")
    ] = False,
    seed: Annotated[int, Option(help="For the model's random operators.")] = 0,
    labels: Annotated[
        Path | None, Option(help="Class names, one a line: shows the top five.")
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Save the outputs as .npz.")
    ] = None,
    json: Json = False,
) -> None:
    """Run a model, and print a summary and a hash of each output."""
    source = Source(model, numerics, floats).for_signature(signature)
    if output:
        check_not_an_input(output, filter(None, [*source.files, *inputs.files, labels]))
    if not fallback:
        source.check_interface()
    arrays = inputs.arrays(source.interface, state)
    with activity("running"):
        shapes = by_input_name(source.interface, inputs.shapes)
        shapes |= {name: x.shape for name, x in arrays.items()}
        constants = inputs.constants(source.interface)
        session = Session(
            source,
            backend=backend,
            threads=threads,
            shapes=shapes,
            constants=constants,
            fallback=fallback,
            seed=seed,
            state=parse_state(state or ()),
        )
        outputs = session.run(arrays) if inputs.input else run_on_accepted(session.run, arrays)
        results = {name: _as_array(y) for name, y in outputs.items()}
    names = read_labels(labels, [y.size for y in results.values()]) if labels else []
    summaries = [_summary(info, results[info.name], names) for info in session.outputs]
    if output:
        write_file(output, npz_bytes(results))
    if json:
        report: dict[str, object] = {"backend": backend, "numerics": source.profile.name}
        report |= {"floats": source.floats, "outputs": summaries}
        display.print_json(report | {"fallback": [node._asdict() for node in session.fallbacks]})
        return
    display.table(
        ["output", "type", ">min", ">max", ">mean", "hash"],
        (
            [
                s["name"],
                f"{s['dtype']}{list(s['shape'])}",
                *(f"{s[k]:.6g}" for k in ("min", "max", "mean")),
                s["hash"],
            ]
            for s in summaries
        ),
    )
    for top in (summary["top"] for summary in summaries if "top" in summary):
        display.say()
        display.table(
            [">class", ">score", "label"],
            ([t["class"], f"{t['score']:.4g}", t["label"]] for t in top),
        )


def _as_array(y: Any) -> Array:
    """A fallback may give strings, sequences and maps, which are shown and saved as text."""
    if isinstance(y, np.ndarray):
        return y.astype(str) if y.dtype == object else y
    return np.array(
        [str(item.tolist() if isinstance(item, np.ndarray) else item) for item in y or ()], str
    )


def _summary(info: TensorInfo, y: Array, labels: list[str]) -> dict[str, Any]:
    summary = info.to_json() | {"shape": y.shape, "hash": tensor_hash(y)}
    values = y.astype(np.float64).ravel() if y.size and y.dtype.kind != "U" else np.array([np.nan])
    with np.errstate(all="ignore"):
        summary |= {"min": values.min(), "max": values.max(), "mean": values.mean()}
    is_scores = bool(labels) and y.size == len(labels)
    if is_scores and np.isnan(values).any():
        display.note(f"warning: output {info.name!r} holds NaN, so its classes have no order.")
    elif is_scores:
        if (q := info.quantization) and q.axis is None:
            values = (values - q.zero_point) * q.scale
        best = np.argsort(-values, kind="stable")[:_TOP].tolist()
        summary["top"] = [{"class": at, "score": values[at], "label": labels[at]} for at in best]
    return summary
