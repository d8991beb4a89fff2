"""What threads, batches and further sessions cost."""

from __future__ import annotations

import argparse
import functools
import subprocess
import sys
import time
import warnings

import numpy as np

from benchmarks.models import HEADLINE, model_path, prepared
from benchmarks.tables import Table
from samebits import Session
from samebits.tools.bench.timing import interleaved_medians
from samebits.tools.reports import duration

SESSIONS = """
import sys
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * 4096
import samebits
session = samebits.Session(sys.argv[1])
before = resident()
import numpy
sessions = [samebits.Session(sys.argv[1]) for _ in range(4)]
for each in sessions:
    each.run({x.name: numpy.zeros(x.shape, x.dtype) for x in each.inputs})
print((resident() - before) / 4, sessions[0].plan.last_run.arena_size)
"""


def threads() -> None:
    table = Table("Model", ">One thread", ">Two", ">Speed-up")
    for name in HEADLINE:
        source, inputs, constants = prepared(model_path(name))
        sessions = [Session(source, threads=n, constants=constants) for n in (1, 2)]
        one, two = interleaved_medians([functools.partial(s.run, inputs) for s in sessions], 2)
        table.row(f"`{name}`", duration(one), duration(two), f"{one / two:.2f}×")
    time.sleep(0.01)
    before = time.process_time()
    time.sleep(1)
    print(f"\nIdle for a second, the process uses {duration(time.process_time() - before)} of CPU.")


def batches() -> None:
    for name in ("kws_int8", "vww_int8", "resnet8_float", "yunet_n_dynamic"):
        source, inputs, _ = prepared(model_path(name))
        batch = {key: np.repeat(x, 10, axis=0) for key, x in inputs.items()}
        calls = [functools.partial(Session(source, threads=1).run, x) for x in (inputs, batch)]
        one, ten = interleaved_medians(calls, 2)
        print(f"{name}: batch 10 takes {ten / one:.1f} times as long as batch 1")


def memory() -> None:
    for name in ("mobilenet_v2_224_int8", "mobilenet_v2_224_qdq_int8", "mobilenet_v2_224_float"):
        Session(path := model_path(name))  # so that the process finds it in the cache
        report = subprocess.check_output([sys.executable, "-c", SESSIONS, path])
        each, arena = map(float, report.split())
        held = (each - arena) / path.stat().st_size
        print(f"{name}: a session holds its arena and {held:.2f} times its file")


def main() -> None:
    parts = {"threads": threads, "batches": batches, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    warnings.simplefilter("ignore")
    for part in parser.parse_args().parts or parts:
        parts[part]()


if __name__ == "__main__":
    main()
