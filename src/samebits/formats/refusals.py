"""How readers and writers refuse a model: all its unsupported features in one error."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from samebits.errors import InvalidModelError, TooLargeError, UnsupportedError
from samebits.formats.staging import DataSizeError, is_staged
from samebits.ir import sources


class RefusedError(UnsupportedError):
    """Everything unsupported in a graph: `locations` lists the source nodes for each feature.

    If every refused node lacks only a size that the data decides, `waiting` lists those nodes, and
    a session can cut the model before them. `too_large` has the features that were refused because
    a tensor exceeds the size limit.
    """

    def __init__(
        self,
        message: str,
        locations: Mapping[str, Sequence[str]] | None = None,
        waiting: Sequence[str] = (),
        too_large: Sequence[str] = (),
    ):
        super().__init__(message)
        self.locations, self.waiting, self.too_large = locations or {}, waiting, too_large


class NeedsSessionError(RefusedError):
    """The model has no single graph, but a session could run it in stages."""


class Refusals:
    """Collects everything unsupported in a model, to report it in one message."""

    def __init__(self, source_lines: Mapping[str, str] | None = None) -> None:
        self._source_lines = source_lines or {}
        self.locations: dict[str, list[str]] = {}
        self._waiting: set[str] = set()  # the features that a later stage could read
        self._too_large: list[str] = []

    def add(self, feature: str, location: str) -> None:
        self.locations.setdefault(feature, []).append(location)

    @contextmanager
    def reading(self, operator: str, location: str) -> Iterator[None]:
        """Read one source node. If it is refused, the block is left and reading goes on."""
        try:
            with sources(location):
                yield
        except RefusedError as nested:
            for feature, locations in nested.locations.items():
                self.locations.setdefault(feature, []).extend(locations)
            self._waiting.update(nested.locations if nested.waiting else ())
            self._too_large += nested.too_large
        except UnsupportedError as error:
            self.add(feature := f"{operator} with {error}", location)
            if isinstance(error, DataSizeError):
                self._waiting.add(feature)
            elif isinstance(error, TooLargeError):
                self._too_large.append(feature)
        except InvalidModelError as error:
            place = self._place(location)
            raise type(error)(f"{operator} node {place} is invalid: {error}") from None

    def _place(self, location: str) -> str:
        line = self._source_lines.get(location)
        return repr(location) + (f" ({line})" if line else "")

    @property
    def operators(self) -> set[str]:
        return {feature.partition(" with ")[0] for feature in self.locations}

    def check(
        self, next_step: str = "Export the model without them, or cut it before the first."
    ) -> None:
        if not self.locations:
            return
        # In a session, stages will resolve the waiting nodes, so only the others are worth naming.
        lasting = {x: at for x, at in self.locations.items() if x not in self._waiting}
        found = lasting if lasting and is_staged() else self.locations
        lines = [
            f"  {feature}, at {self._place(locations[0])}"
            + (f" and {len(locations) - 1} more" if locations[1:] else "")
            for feature, locations in found.items()
        ]
        message = "\n".join(["the model has unsupported parts:", *lines, next_step])
        waiting = [] if lasting else [at for locations in found.values() for at in locations]
        raise RefusedError(message, found, waiting, self._too_large)
