"""Every corpus model against its fastest peer, as a Markdown table."""

from __future__ import annotations

import argparse
import json
import statistics
import warnings
from pathlib import Path

from benchmarks.chart import chart
from benchmarks.models import HEADLINE, SETS, corpus_models, model_path, prepared
from benchmarks.tables import Table, first_line
from samebits import SamebitsError
from samebits.tools.bench.driver import bench
from samebits.tools.reports import duration

SUFFIXES = ".onnx", ".tflite"


def members(wanted: str) -> list[str]:
    """The models of a set or a folder. Anything else is one model."""
    if wanted == "others":
        return [name for name in corpus_models() if name not in HEADLINE]
    in_folder = [str(x) for x in sorted(Path(wanted).glob("*")) if x.suffix in SUFFIXES]
    return SETS.get(wanted) or in_folder or [wanted]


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
    table = Table("Model", ">samebits", "Fastest peer", ">Its time", ">Ratio")
    results, charted = {}, {}
    for wanted in arguments.models or [*SETS, "others"]:
        ratios = {}
        for name in members(wanted):
            path = model_path(name)
            try:
                source, inputs, constants = prepared(path)
                found = bench(
                    source,
                    shapes={name: x.shape for name, x in inputs.items()},
                    constants=constants,
                    threads=arguments.threads,
                    vs=True,
                    seconds=arguments.seconds,
                )
            except SamebitsError as error:
                table.row(f"`{path.stem}`", first_line(error))
                continue
            peer, results[name] = found.fastest_peer, found.to_json()
            rival = [peer.name, duration(peer.seconds), f"{peer.ratio:.2f}×"] if peer else ["none"]
            table.row(f"`{path.stem}`", duration(found.seconds), *rival)
            ratios |= {name: peer.ratio} if peer else {}
        if len(ratios) > 1:
            mean = statistics.geometric_mean(ratios.values())
            table.summary(f"{Path(wanted).name}, geometric mean", f"{mean:.2f}×")
        charted |= {wanted: ratios} if wanted in SETS else {}
    if arguments.chart:
        arguments.chart.write_text(chart(charted))
    if arguments.json:
        arguments.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
