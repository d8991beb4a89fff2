"""How readers and writers refuse a model: all its unsupported features in one error."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from samebits.errors import InvalidModelError, UnsupportedError, support
from samebits.ir import sources


class NodeBudget:
    """Limits the nodes read inside subgraphs, which a small file can multiply without end."""

    def __init__(self, limit: int, refusal: str):
        self._left, self._refusal = limit, refusal

    def spend(self, nodes: int) -> None:
        self._left -= nodes + 1  # an empty subgraph takes time too
        support(self._left >= 0, self._refusal)


class RefusedError(UnsupportedError):
    """Everything unsupported in a graph: `locations` lists the source nodes for each feature."""

    def __init__(self, message: str, locations: Mapping[str, Sequence[str]] | None = None):
        super().__init__(message)
        self.locations = locations or {}


class Refusals:
    """Collects everything unsupported in a model, to report it in one message."""

    def __init__(self) -> None:
        self.locations: dict[str, list[str]] = {}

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
        except UnsupportedError as error:
            self.add(f"{operator} with {error}", location)
        except InvalidModelError as error:
            raise type(error)(f"{operator} node {location!r} is invalid: {error}") from None

    @property
    def operators(self) -> set[str]:
        return {feature.partition(" with ")[0] for feature in self.locations}

    def check(
        self, next_step: str = "Export the model without them, or cut it before the first."
    ) -> None:
        if not self.locations:
            return
        lines = [
            f"  {feature}, at {locations[0]!r}"
            + (f" and {len(locations) - 1} more" if locations[1:] else "")
            for feature, locations in self.locations.items()
        ]
        message = "\n".join(["the model has unsupported parts:", *lines, next_step])
        raise RefusedError(message, self.locations)
