"""What TFLite Micro can run."""

from __future__ import annotations

from collections.abc import Iterable

from samebits.ir import Node


def check_for_micro(nodes: Iterable[Node]) -> None:
    pass
