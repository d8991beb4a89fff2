"""However the work is split, and whichever worker dies, the file and the figures are the same."""

import multiprocessing
import os
import signal
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

from samebits import BackendError
from samebits.formats.onnx.custom import CUSTOM_OPERATORS
from samebits.tools.evaluate import evaluate
from samebits.tools.quantize import quantize
from samebits.tools.workers import open_workers
from tests.support.clusters import loopback_cluster
from tests.support.command import samebits
from tests.support.onnx_models import onnx_model
from tests.tools.quantize.models import classifier, images, normal, saved

DATA = {"x": images(100), "y": [0, 1, 2, 3] * 25}


def outcome(folder, **options):
    source = saved(folder, classifier())
    report = quantize(source, folder / "q.tflite", DATA, **options)
    figures = evaluate([f"{source}@cpu", report.path], DATA, **options)
    results = [replace(x, model="") for x in figures.results]
    return report.path.read_bytes(), replace(report, path=None), figures.samples, results


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return outcome(tmp_path_factory.mktemp("alone"))


class Killer:
    """Kills the next of `victims()` once each activity is under way."""

    def __init__(self, victims, *activities):
        self.victims, self.pending = victims, set(activities)

    def __call__(self, activity, done, total):
        if activity in self.pending and total / 5 < done < total / 2:
            self.pending.remove(activity)
            os.kill(self.victims()[0], signal.SIGKILL)


def test_two_processes_of_which_one_is_killed(tmp_path, alone):
    before = set(multiprocessing.active_children())
    killer = Killer(
        lambda: [x.pid for x in set(multiprocessing.active_children()) - before], "calibrating"
    )
    assert outcome(tmp_path, jobs=2, progress=killer) == alone
    assert not killer.pending


@pytest.mark.slow
def test_two_processes(tmp_path, alone):
    assert outcome(tmp_path, jobs=2) == alone


def test_workers_get_the_operators_of_a_plugin(tmp_path):
    graph = "(float[1, 2] x) => (float[1, 2] y) { y = com.microsoft.Backwards(x) }"
    (plugin := tmp_path / "plugin.py").write_text(
        "import samebits\n"
        "samebits.custom_operator('com.microsoft', 'Backwards')(lambda op, x: op.Neg(x))"
    )
    np.savez(data := tmp_path / "data.npz", x=np.eye(2, dtype=np.float32), y=[1, 0])
    model = f"{saved(tmp_path, onnx_model(graph))}@reference"
    try:
        found = samebits("eval", model, "--data", data, "--plugin", plugin, "-j", 2, "--json").json
    finally:
        CUSTOM_OPERATORS.pop("com.microsoft.Backwards", None)
    assert found["results"][0]["correct"] == 2


def test_without_dask_the_message_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(BackendError, match=r'pip install "samebits\[cluster]"'):
        open_workers(1, "tcp://127.0.0.1:1").__enter__()


@pytest.fixture
def cluster():
    with loopback_cluster(workers=2) as started:
        yield started


def test_a_dask_cluster_whole_and_with_a_worker_killed(tmp_path, alone, cluster):
    assert outcome(tmp_path, scheduler=cluster.scheduler_address) == alone
    nannies = list(cluster.workers.values())
    killer = Killer(lambda: [nannies.pop().pid], "calibrating", "running the samples")
    assert outcome(tmp_path, scheduler=cluster.scheduler_address, progress=killer) == alone
    assert not killer.pending


@pytest.mark.slow
def test_a_pt2_with_free_sizes_on_workers_in_another_folder(tmp_path, cluster, monkeypatch):
    from tests.formats.pytorch.programs import saved, torch

    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3))
    free = ({1: torch.export.Dim("length")},)
    program = torch.export.export(layers.eval(), (torch.zeros(1, 4, 8),), dynamic_shapes=free)
    monkeypatch.chdir(tmp_path)  # the cluster has started already
    Path("model.pt2").write_bytes(saved(program))
    Path("data").mkdir()
    for length in range(2, 14):
        np.save(f"data/{length}.npy", normal(length, 8))

    def results(model, **options):
        report = quantize(model, "q.tflite", "data", **options)
        figures = evaluate([model, "@cpu", "q.tflite"], "data", **options)
        assert report.samples == figures.samples == 12
        return report.path.read_bytes(), [x.agreement for x in figures.results]

    expected = results("model.pt2")
    assert results("model.pt2", scheduler=cluster.scheduler_address) == expected
    assert results(program, jobs=2) == expected


@dataclass
class Fatal:
    def start(self):
        os._exit(1)


@pytest.mark.slow
def test_work_that_kills_every_worker_ends_in_an_error():
    with open_workers(2, None) as workers, pytest.raises(BackendError, match="keep dying"):
        list(workers.map(Fatal(), range(3)))
