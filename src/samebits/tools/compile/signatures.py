"""Which of a file's signatures go into a library. Each becomes a model."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from samebits.errors import InputError, SamebitsError, SamebitsWarning
from samebits.loader import Source
from samebits.tools.compile.models import LibraryModel


class Entry(NamedTuple):
    """A graph to compile. One that is `optional` was not asked for by name, and may be left out."""

    name: str
    source: Source
    is_first: bool = True
    optional: bool = False


@contextmanager
def unless_refused(name: str, is_optional: bool) -> Iterator[None]:
    """Files for training often have a signature that only TensorFlow runs, such as `save`."""
    try:
        yield
    except SamebitsError as error:
        if not is_optional:
            raise
        warnings.warn(f"the signature {name} is left out: {error}", SamebitsWarning, stacklevel=1)


def stem_of(source: Source) -> str:
    """What a library calls the model."""
    return source.path.stem if source.path else "model"


def entries(sources: Sequence[Source], keys: Sequence[str]) -> list[Entry]:
    """The first graph of each file, and then the others. `keys` apply to files that have one."""
    known = [key for source in sources for key in source.model.signature_graphs]
    if unknown := [key for key in keys if key not in known]:
        listed = ", ".join(map(repr, dict.fromkeys(known))) or "none"
        raise InputError(f"no model has the signature {unknown[0]!r}. They have: {listed}.")
    firsts, others = [], []
    for source in sources:
        stem, graphs = stem_of(source), source.model.signature_graphs
        chosen = [key for key in graphs if key in keys]
        wanted = {graphs[key]: key for key in chosen or graphs}
        if 0 in wanted or not chosen:
            firsts.append(Entry(stem, source.for_signature(wanted[0]) if chosen else source))
        shares = len(wanted) > 1 or not chosen
        for key in (key for graph, key in wanted.items() if graph):
            with unless_refused(name := f"{stem}_{key}", not chosen):
                others.append(Entry(name, source.for_signature(key, shares), False, not chosen))
    return firsts + others


def among(source: Source, compiled: Sequence[LibraryModel]) -> Source:
    """A first graph, which must share its variables if another of its file's was `compiled`."""
    is_shared = any(x.file_hash == source.file_digest and x.origin.hosted.graph for x in compiled)
    return source.for_signature(None, True) if is_shared else source


def with_obstacles(models: Sequence[LibraryModel]) -> Iterator[LibraryModel]:
    """LiteRT would run a signature that was left out, with its own bits and its own variables."""
    for model in models:
        have = {x.origin.hosted.graph for x in models if x.file_hash == model.file_hash}
        graphs = {"": 0, **model.origin.hosted.signature_graphs}
        lacking = [key for key, graph in graphs.items() if graph not in have]
        if lacking:
            obstacle = f"the signature {lacking[-1]!r} was not compiled. Compile them all."
            yield replace(model, origin=replace(model.origin, obstacle=obstacle))
        else:
            yield model
