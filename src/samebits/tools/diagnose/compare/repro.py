"""Writing a faulty layer of each side as a model of its own, for `--repro`."""

from __future__ import annotations

import hashlib
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from samebits.content import Content
from samebits.errors import UnsupportedError, support
from samebits.files import check_not_an_input, write_into
from samebits.formats.model import fits_one_message
from samebits.inputs.files import npz_bytes
from samebits.tools.diagnose.capture.cutting import cut_out, written_as_onnx
from samebits.tools.diagnose.capture.sides import Side
from samebits.tools.diagnose.layerwise.mismatch import Mismatch

_INPUT = "input.npz"
_MARK = b"samebits repro of"  # that archive's comment is this, and then the models' hashes


def write_repro(
    sides: Sequence[Side], fault: Mismatch, folder: Path, sources: Sequence[Path]
) -> list[Path]:
    """Writes both sides of a faulty layer as models, and A's input. Never replaces `sources`."""
    pair, replay = fault.pair, fault.replay
    halves = list(zip("ab", sides, (pair.a, pair.b)))
    arrays = {x: side.traces[0].dequantized(x) for _, side, half in halves for x in half.inputs}
    if replay.subgraph.inputs == (pair.a, pair.b)[fault.side].inputs:
        arrays |= dict(zip(replay.subgraph.inputs, replay.inputs))
    for link in pair.inputs if fault.side else ():
        assert link.layout is not None
        if link.b in arrays:
            arrays[link.a] = link.layout.inverse(arrays[link.b])
    models = {}
    try:
        for letter, side, subgraph in reversed(halves):  # A is last, so `inputs` are A's
            model, given = side.spec.source.model, [arrays[x] for x in subgraph.inputs]
            if model.can_add_outputs:
                format, (content, inputs) = model.format, cut_out(side, subgraph, given)
            else:
                format, (content, inputs) = "onnx", written_as_onnx(subgraph, given)
            support(fits_one_message(len(content)), "a layer with 2 GB of weights")
            models[f"{letter}.{format}"] = content
    except UnsupportedError as error:
        step = "--html shows the layer's parameters in both files."
        raise UnsupportedError(f"--repro does not support {error}. {step}") from None
    comment = b" ".join([_MARK, *map(_digest, models.values())])
    files = dict(sorted(models.items())) | {_INPUT: npz_bytes(inputs, comment)}
    for name in files:
        check_not_an_input(folder / name, sources)
    write_into(folder, files, _earlier_files(folder))
    return [folder / name for name in files]


def _earlier_files(folder: Path) -> set[str]:
    """The files in `folder` that an earlier repro wrote and nobody has changed since."""
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(folder / _INPUT) as archive:
        if archive.comment.startswith(_MARK):
            models = folder.glob("[ab].*")
            return {_INPUT, *(x.name for x in models if _digest(x.read_bytes()) in archive.comment)}
    return set()


def _digest(content: Content) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()
