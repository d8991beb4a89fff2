"""Which inputs or outputs of two files are called the same, however a converter decorated them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from samebits.formats.interface import ModelInterface
from samebits.ir import TensorInfo

_DECORATION = re.compile(r"^serving_default_|:0$")
_NUMBERED_BY_TENSORFLOW = re.compile(r"(Stateful)?PartitionedCall.*|Identity(_\d+)?(:0)?")


def _names(model: ModelInterface, infos: Sequence[TensorInfo]) -> dict[str, str]:
    """Each spelling that stands for only one tensor, and that tensor. Signature keys come first."""
    own = {info.name for info in infos}
    keys = [(key, name) for key, name in model.aliases.items() if name in own]
    keyed = {name for _, name in keys}
    names = [x.name for x in infos]
    names = [x for x in names if not (x in keyed and _NUMBERED_BY_TENSORFLOW.fullmatch(x))]
    spellings = dict.fromkeys(
        (spelling, name)
        for text, name in (*keys, *zip(names, names))
        for spelling in (text, re.sub(r"\W+", "_", _DECORATION.sub("", text)).strip("_").lower())
    )
    counts = Counter(spelling for spelling, _ in spellings)
    return {x: name for x, name in spellings if counts[x] == 1} | dict(keys)


def _namesakes(mine: dict[str, str], theirs: dict[str, str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for spelling, name in mine.items():
        if spelling in theirs and name not in found and theirs[spelling] not in found.values():
            found[name] = theirs[spelling]
    return found


def input_namesakes(a: ModelInterface, b: ModelInterface) -> dict[str, str]:
    """For each input of A that has one, the input of B with the same name."""
    return _namesakes(_names(a, a.inputs), _names(b, b.inputs))


def output_namesakes(a: ModelInterface, b: ModelInterface) -> dict[str, str]:
    return _namesakes(_names(a, a.outputs), _names(b, b.outputs))
