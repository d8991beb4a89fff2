"""Other people's models, which live beside the checkout and are never committed."""

import os
from pathlib import Path

import pytest

SHARED = Path(os.environ.get("SAMEBITS_CORPUS") or Path(__file__).parents[3] / "shared")


def shared(relative):
    """A path in the corpus. The test is skipped if the corpus is absent."""
    if not SHARED.is_dir():
        pytest.skip(f"the model corpus is not in {SHARED}; set SAMEBITS_CORPUS")
    return SHARED / relative


def model(name):
    (path,) = shared("models").glob(f"*/{name}.*")
    return path
