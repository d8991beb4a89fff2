"""Every corpus model against its fastest peer, as a Markdown table."""

from __future__ import annotations

import argparse
import json
import statistics
import warnings
from pathlib import Path

import numpy as np

from benchmarks.chart import chart
from samebits import SamebitsError
from samebits.cli.display import duration
from samebits.inputs.checking import unfrozen_inputs
from samebits.inputs.files import random_inputs
from samebits.loader import Source
from samebits.tools.bench.driver import bench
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
SUFFIXES = ".onnx", ".tflite"
TOKENS = 128  # for a model from outside the corpus whose inputs are [batch, sequence]


def corpus_models() -> dict[str, Path]:
    return {
        path.stem: path
        for path in sorted(SHARED.glob("models/*/*"))
        if path.parent.name != "inputs"
    }


def prepared(name: str, path: Path, floats: str | None = None) -> tuple[Source, dict, dict]:
    """The model, inputs for it, and its frozen inputs. An .npz of its name may give the inputs."""
    source, constants = Source(path, floats=floats), CONSTANTS.get(name, {})
    if (given := path.with_suffix(".npz")).exists():
        names = {x.name for x in source.model.inputs}
        return source, {key: x for key, x in np.load(given).items() if key in names}, constants
    sequences = [x for x in source.model.inputs if x.dtype == np.int64 and len(x.shape) == 2]
    shapes = SHAPES.get(name) or {
        x.name: tuple(n if isinstance(n, int) else m for n, m in zip(x.shape, (1, TOKENS)))
        for x in sequences
    }
    return source, random_inputs(unfrozen_inputs(source.model, shapes, constants)), constants


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", help="names, sets (int8, float, others), paths or folders"
    )
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--json", type=Path, help="also write every measurement here")
    parser.add_argument("--chart", type=Path, help="draw the int8 and float sets here, as SVG")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    paths = corpus_models()
    if not paths:
        parser.error(f"there are no models in {SHARED}; set SAMEBITS_CORPUS")
    sets = SETS | {"others": [name for name in paths if not any(name in s for s in SETS.values())]}

    print("| Model | samebits | Fastest peer | Its time | Ratio |\n|---|--:|---|--:|--:|")
    results, charted = {}, {}
    for wanted in arguments.models or sets:
        ratios = {}
        in_folder = [str(x) for x in sorted(Path(wanted).glob("*")) if x.suffix in SUFFIXES]
        for name in sets.get(wanted, in_folder or [wanted]):
            try:
                source, inputs, constants = prepared(name, paths.get(name, Path(name)))
                found = bench(
                    source,
                    shapes={name: x.shape for name, x in inputs.items()},
                    constants=constants,
                    threads=arguments.threads,
                    vs=True,
                    seconds=arguments.seconds,
                )
            except SamebitsError as error:
                print(f"| `{Path(name).stem}` | {str(error).splitlines()[0]} | | | |", flush=True)
                continue
            peer, results[name] = found.fastest_peer, found.to_json()
            rival = (
                f"{peer.name} | {duration(peer.seconds)} | {peer.ratio:.2f}×"
                if peer
                else "none | |"
            )
            print(f"| `{Path(name).stem}` | {duration(found.seconds)} | {rival} |", flush=True)
            ratios |= {name: peer.ratio} if peer else {}
        if len(ratios) > 1:
            mean = statistics.geometric_mean(ratios.values())
            print(f"| **{Path(wanted).name}, geometric mean** | | | | **{mean:.2f}×** |")
        charted |= {wanted: ratios} if wanted in SETS else {}
    if arguments.chart:
        arguments.chart.write_text(chart(charted))
    if arguments.json:
        arguments.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
