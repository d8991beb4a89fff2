"""The models that are measured, and their inputs."""

import sys
from pathlib import Path

import numpy as np

from samebits.inputs.checking import unfrozen_inputs
from samebits.inputs.files import random_inputs
from samebits.loader import Source
from tests.support.corpus import CONSTANTS, SHAPES, SHARED

SETS = {
    "int8": [
        *("kws_int8", "vww_int8", "resnet8_int8", "mobilenet_v2_224_int8"),
        *("ssd_mobilenet_v3_int8", "mobilenet_v2_224_qdq_int8", "resnet18_224_qdq_int8"),
    ],
    "float": [
        *("vww_float", "resnet8_float", "blazeface_short_fp16", "mobilenet_v2_224_float"),
        *("yunet_n_320", "ultraface_rfb_320_opset9"),
    ],
}
HEADLINE = [name for names in SETS.values() for name in names]
TOKENS = 128  # for a model from outside the corpus whose inputs are [batch, sequence]


def corpus_models() -> dict[str, Path]:
    paths = [path for path in sorted(SHARED.glob("models/*/*")) if path.parent.name != "inputs"]
    if not paths:
        sys.exit(f"there are no models in {SHARED}. Set SAMEBITS_CORPUS, or give a model's path.")
    return {path.stem: path for path in paths}


def model_path(name: str) -> Path:
    """`name` is a path, or the name of a model in the corpus."""
    if Path(name).is_file():
        return Path(name)
    if name not in (paths := corpus_models()):
        sys.exit(f"{name} is not a file. The corpus has {', '.join(paths)}.")
    return paths[name]


def prepared(path: Path, floats: str | None = None) -> tuple[Source, dict, dict]:
    """The model, inputs for it, and its frozen inputs. An .npz of its name may give the inputs."""
    source, constants = Source(path, floats=floats), CONSTANTS.get(path.stem, {})
    if (given := path.with_suffix(".npz")).exists():
        names = {x.name for x in source.model.inputs}
        return source, {key: x for key, x in np.load(given).items() if key in names}, constants
    sequences = [x for x in source.model.inputs if x.dtype == np.int64 and len(x.shape) == 2]
    shapes = SHAPES.get(path.stem) or {
        x.name: tuple(n if isinstance(n, int) else m for n, m in zip(x.shape, (1, TOKENS)))
        for x in sequences
    }
    return source, random_inputs(unfrozen_inputs(source.model, shapes, constants)), constants
