"""Cutting a few layers out of a file, to hand them on or to run them alone."""

from __future__ import annotations

import hashlib
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from samebits.errors import SamebitsError, UnsupportedError, support
from samebits.inputs.files import npz_bytes
from samebits.ir import Array, Value
from samebits.runners import Job, RunFailure, execute
from samebits.tools.diagnose.capture.sides import Side, as_value
from samebits.tools.diagnose.causes.replay import Trial
from samebits.tools.diagnose.graph.alignment import Pair
from samebits.tools.diagnose.graph.dequantized import to_real, to_stored
from samebits.tools.diagnose.graph.subgraphs import Segment

_INPUT = "input.npz"
_MARK = b"samebits repro of"  # starts that archive's comment, which the models' hashes follow


def _in_file(side: Side, value: Value, stored: Array) -> tuple[str, Array]:
    """The name and the contents of the file's tensor that `value` holds."""
    support(value.label, "cutting out a layer whose input or output has no name in the file")
    assert value.label is not None
    tensor = stored.transpose(value.label.perm) if value.label.perm else stored
    known = side.shapes.get(value.label.name, ())
    return value.label.name, tensor.reshape(known) if len(known) > 1 else tensor


def _cut(side: Side, segment: Segment, reals: Sequence[Array]) -> tuple[bytes, dict[str, Array]]:
    """The segment as a model of the side's format, and its inputs by name."""
    source, trace = side.subject.source, side.traces[0]
    states = {state.value for state in trace.network.graph.states}
    inputs = dict(
        _in_file(side, value, to_stored(x, value.type))
        for value, x in zip(segment.inputs, reals)
        if value not in states
    )
    output = segment.output
    while output.label is None and (readers := trace.network.readers.get(output)):
        output = readers[0].node.outputs[0]
    outputs = dict([_in_file(side, output, np.empty(output.shape, output.dtype.numpy))])
    return source.model.extract(inputs, outputs), inputs


def rerun(side: Side, segment: Segment, reals: Sequence[Array]) -> Array | None:
    """What the side's own runner makes of these inputs, if the segment can be run alone."""
    if side.subject.runner is None or segment.output.label is None:
        return None
    try:
        content, inputs = _cut(side, segment, reals)
    except SamebitsError:
        return None
    outcome = execute(side.subject.runner, Job(content), [inputs])
    if isinstance(outcome, RunFailure):
        return None
    return to_real(as_value(outcome[0].outputs[0], segment.output), segment.output.type)


def files(a: Side, b: Side, pair: Pair, position: int, trial: Trial) -> dict[str, bytes]:
    """Both sides of `pair` as models, and A's input. `trial` failed on side `position`."""
    reals = {x: side.traces[0].real(x) for side, s in ((a, pair.a), (b, pair.b)) for x in s.inputs}
    if trial.segment.inputs == (pair.a, pair.b)[position].inputs:
        reals |= dict(zip(trial.segment.inputs, trial.inputs))
    for link in pair.inputs if position else ():
        assert link.layout is not None
        reals[link.a] = link.layout.inverse(reals[link.b])
    found = {}
    try:
        for letter, side, segment in (("b", b, pair.b), ("a", a, pair.a)):
            content, inputs = _cut(side, segment, [reals[x] for x in segment.inputs])
            found[f"{letter}.{side.subject.source.model.format}"] = content
    except UnsupportedError as error:
        raise UnsupportedError(f"--repro does not support {error}.") from None
    comment = b" ".join([_MARK, *map(_digest, found.values())])
    return dict(sorted(found.items())) | {_INPUT: npz_bytes(inputs, comment)}


def earlier_files(folder: Path) -> set[str]:
    """Those in `folder` that are still as an earlier repro left them, and so may be replaced."""
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(folder / _INPUT) as archive:
        if archive.comment.startswith(_MARK):
            models = folder.glob("[ab].*")
            return {_INPUT, *(x.name for x in models if _digest(x.read_bytes()) in archive.comment)}
    return set()


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()
