"""Other people's models, which live beside the checkout and are never committed."""

import os
from pathlib import Path

import numpy as np
import pytest

from tests.support.paths import ROOT

SHARED = Path(os.environ.get("SAMEBITS_CORPUS") or ROOT.parent / "shared")

# What it takes to run the models whose files leave something open.
SHAPES = {
    "yunet_n_dynamic": {"input": (1, 3, 256, 320)},
    "ppocr_v4_det": {"x": (1, 3, 192, 384)},
    "ppocr_v2_cls": {"x": (1, 3, 48, 192)},
    "silero_vad": {"input": (1, 576), "state": (2, 1, 128)},
}
CONSTANTS = {"silero_vad": {"sr": np.array(16000)}}


def shared(relative):
    """A path in the corpus. The test is skipped if the corpus is absent."""
    if not SHARED.is_dir():
        pytest.skip(f"the model corpus is not in {SHARED}; set SAMEBITS_CORPUS")
    return SHARED / relative


def model(name):
    (path,) = shared("models").glob(f"*/{name}.*")
    return path


def exported(name):
    """One of the models that `make bench-varying` runs, from the folder SAMEBITS_MODELS."""
    if not (path := Path(os.environ.get("SAMEBITS_MODELS", ""), f"{name}.onnx")).is_file():
        pytest.skip(f"set SAMEBITS_MODELS to a folder that holds {path.name}")
    return path


def exported_folder(name):
    """A language model with its tokenizer, from SAMEBITS_MODELS. docs/generating.md lists them."""
    if not (path := Path(os.environ.get("SAMEBITS_MODELS", ""), name)).is_dir():
        pytest.skip(f"set SAMEBITS_MODELS to a folder that holds {name}/")
    return path


def model_names(format):
    """For parametrising a test. Without the corpus there is one name, whose test then skips."""
    return sorted(path.stem for path in SHARED.glob(f"models/{format}/*.{format}")) or ["absent"]


def onnx_cases(but):
    """The names of the folders, likewise."""
    names = {path.parent.name for path in SHARED.glob("cases/*/model.onnx")}
    return sorted(names - but) or ["absent"]
