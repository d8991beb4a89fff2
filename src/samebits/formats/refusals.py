"""How readers and writers refuse a model: all its unsupported features in one error."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from samebits.errors import InvalidModelError, UnsupportedError, support
from samebits.ir import sources


class NodeBudget:
    """Counts the nodes read inside subgraphs, which a small file can multiply without end."""

    def __init__(self, limit: int, refusal: str):
        self._left, self._refusal = limit, refusal

    def spend(self, nodes: int) -> None:
        self._left -= nodes + 1  # an empty subgraph takes time too
        support(self._left >= 0, self._refusal)


class RefusedError(UnsupportedError):
    """Everything unsupported in a graph: `places` lists the source nodes for each feature."""

    def __init__(self, message: str, places: Mapping[str, Sequence[str]] | None = None):
        super().__init__(message)
        self.places = places or {}


class Refusals:
    """Collects everything unsupported in a model, to report it in one message."""

    def __init__(self) -> None:
        self.places: dict[str, list[str]] = {}

    def add(self, feature: str, place: str) -> None:
        self.places.setdefault(feature, []).append(place)

    @contextmanager
    def reading(self, operator: str, place: str) -> Iterator[None]:
        """Read one source node. If it is refused, the block is left and reading goes on."""
        try:
            with sources(place):
                yield
        except RefusedError as nested:
            for feature, places in nested.places.items():
                self.places.setdefault(feature, []).extend(places)
        except UnsupportedError as error:
            self.add(f"{operator} with {error}", place)
        except InvalidModelError as error:
            raise type(error)(f"{operator} node {place!r} is invalid: {error}") from None

    @property
    def operators(self) -> set[str]:
        return {feature.partition(" with ")[0] for feature in self.places}

    def check(
        self, next_step: str = "Export the model without them, or cut it before the first."
    ) -> None:
        if not self.places:
            return
        lines = [
            f"  {feature}, at {places[0]!r}"
            + (f" and {len(places) - 1} more" if places[1:] else "")
            for feature, places in self.places.items()
        ]
        message = "\n".join(["the model has unsupported parts:", *lines, next_step])
        raise RefusedError(message, self.places)
