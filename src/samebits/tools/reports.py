"""The JSON form of reports, which `to_json` returns and `--json` prints."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from samebits.ir import TensorInfo


def as_json(item: Any) -> Any:
    """`item` in JSON's own types. It has no NaN or infinity, so those become None."""
    if isinstance(item, TensorInfo):
        return as_json(item.to_json())
    if is_dataclass(item):
        return {x.name: as_json(getattr(item, x.name)) for x in fields(item)}
    if isinstance(item, tuple) and hasattr(item, "_asdict"):
        return as_json(item._asdict())
    if isinstance(item, Mapping):
        return {str(key): as_json(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return list(map(as_json, item))
    if isinstance(item, np.generic):
        return as_json(item.item())
    if isinstance(item, os.PathLike):
        return os.fspath(item)
    return None if isinstance(item, float) and not math.isfinite(item) else item


def json_object(*parts: Any, **members: Any) -> dict[str, Any]:
    """One object with the members of each of `parts` that is not None, and then `members`."""
    objects = (as_json(part) for part in (*parts, members) if part is not None)
    return {key: value for each in objects for key, value in each.items()}
