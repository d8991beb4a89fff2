"""A decoder's file, specialised for one sequence and for the logits that are wanted."""

from __future__ import annotations

import hashlib
from dataclasses import replace
from typing import Any

from samebits.backends.executable import Recipe
from samebits.backends.toolchain.cache import cached_json
from samebits.files import StrPath
from samebits.formats.interface import ModelInterface
from samebits.ir import Graph, TensorInfo
from samebits.loader import Source


class DecoderSource(Source):
    """The batch is fixed at one. `keep_last` leaves out the logits of all but the last token."""

    def __init__(self, path: StrPath, tokens: str, floats: str | None = None):
        super().__init__(path, floats=floats)
        self._tokens, self._logits = tokens, ""
        self._fix_batch()

    def __getstate__(self) -> Any:
        return super().__getstate__(), self._tokens, self._logits

    def __setstate__(self, state: Any) -> None:
        source, self._tokens, self._logits = state
        super().__setstate__(source)
        self._fix_batch()

    def _fix_batch(self) -> None:
        tokens = self._tokens
        batch = next((x.shape[0] for x in self.interface.inputs if x.name == tokens and x.shape), 1)

        def for_one(x: TensorInfo) -> TensorInfo:
            is_batched = x.shape and len(x.shape) > 1 and x.shape[0] == batch
            return replace(x, shape=(1, *x.shape[1:])) if x.shape and is_batched else x

        if isinstance(batch, str):
            self.interface = ModelInterface.from_json(self.interface.to_json())
            self.interface.inputs = list(map(for_one, self.interface.inputs))

    def mixes_tokens(self) -> bool:
        """Whether it quantises with one range for a whole tensor, and so for all of a run's tokens.

        The answer is cached, since a warm start does not parse the file.
        """

        def search() -> bool:
            return any("DynamicQuantize" in name for name in self.model.operator_names())

        return bool(cached_json(f"mixes tokens {self.file_digest.hex()}", search))

    def keep_last(self, logits: str) -> None:
        self._logits = logits

    def recipe(self, *arguments: Any, **options: Any) -> Recipe:
        whole = super().recipe(*arguments, **options)
        if not self._logits:
            return whole

        def lower() -> Graph:
            from samebits.codegen.graph.batches import with_last_piece

            graph = whole.lower()
            if (logits := graph.outputs[self._logits]).rank != 3:
                return graph
            with graph.contract():
                return with_last_piece(graph, self._logits, logits.shape[1])

        key = hashlib.sha256(f"{whole.key} last {self._logits}".encode()).hexdigest()
        return replace(whole, key=key, lower=lower)
