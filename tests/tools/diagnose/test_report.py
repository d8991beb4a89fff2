"""The figures in a report, and its text, JSON and page."""

import html
import shlex

import ai_edge_litert as litert
import numpy as np
import pytest

from samebits import __version__, diff
from samebits.tools.diagnose.measures import error_stats
from tests.support.command import samebits
from tests.support.onnx_models import onnx_model
from tests.tools.diagnose import networks
from tests.tools.diagnose.test_command import without_bias

NAN, INF = np.nan, np.inf


@pytest.mark.parametrize(
    ("a", "b", "snr", "cosine"),
    [
        ([3, 4], [3, 4.5], 20, 27 / 5 / 29.25**0.5),
        ([3, 4], [-3, -4], -6.0206, -1),
        ([3, 4], [3, 4], None, 1),
        ([3, 4], [0, 0], 0, None),
        ([0, 0], [3, 4], None, None),
        ([3, 4, NAN, -INF], [3, 4.5, NAN, -INF], 20, 27 / 5 / 29.25**0.5),
        ([3, 4, 1], [3, 4, NAN], None, None),
        ([3e30, 4e30], [3e30, 4.5e30], 20, 27 / 5 / 29.25**0.5),
        ([3, 4] * 50_000, [3, 4.5] * 50_000, 20, 27 / 5 / 29.25**0.5),
        ([], [], None, None),
    ],
)
def test_signal_to_noise_ratio_and_cosine(a, b, snr, cosine):
    error = error_stats(np.float32(a), np.float32(b))
    assert (error.snr, error.cosine) == pytest.approx((snr, cosine), abs=1e-4)  # four decimals


def test_the_last_bits_of_floats_are_not_counted():
    x = np.float32([1, 1.25, 1.5, 1.75])
    assert str(error_stats(x, np.nextafter(x, 2))) == "the values are up to 1.19e-07 apart"
    assert str(error_stats(x, x * [1, 1, 1, 0])) == "25% of the values differ, by up to 1.75"


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a b")
    (folder / "a.onnx").write_bytes(networks.as_onnx())
    (folder / "b.tflite").write_bytes(without_bias(networks.as_int8()))
    return f"{folder}/a.onnx@reference", f"{folder}/b.tflite@litert-ref"


def test_the_text_the_json_and_the_page_say_the_same(faulty, tmp_path):
    document = samebits("diff", *faulty, "--json").json
    arguments = ["diff", *faulty, "--layers", "--html", str(tmp_path / "page.html")]
    text, page = samebits(*arguments).stdout, html.unescape((tmp_path / "page.html").read_text())
    assert shlex.split(document["command"]) == ["samebits", "diff", *faulty, "--json"]
    assert document["versions"] == {"samebits": __version__, "ai-edge-litert": litert.__version__}
    (output,), layer = document["outputs"], document["layers"][2]["accumulated"]
    for shown in (text, page):
        assert shlex.join(arguments) in shown and f"ai-edge-litert {litert.__version__}" in shown
        assert f"{round(output['top1'] * output['rows'])} of {output['rows']}" in shown
        for error in (output["error"], layer):
            assert f"{error['snr']:.1f} dB" in shown and f"{error['cosine']:.6f}" in shown
    graph = document["findings"][0]["b_graph"]
    edges = {(graph[at]["name"], x["name"]) for x in graph for at in x["inputs"]}
    assert {("t_stem", "t_dw"), ("t_dw", "t_mix"), ("t_stem", "t_joined")} <= edges
    assert page.count('class="culprit"') == 2


@pytest.mark.parametrize(("last", "top1"), [("Softmax(x)", 2 / 3), ("Tanh(x)", None)])
def test_top1_is_given_for_scores_alone(last, top1, tmp_path):
    model = onnx_model(f"(float[3, 2] x) => (float[3, 2] y) {{ y = {last} }}")
    np.savez(
        tmp_path / "dump.npz", x=np.float32([[0, 1]] * 3), y=np.float32([[0, 1], [0, 1], [1, 0]])
    )
    assert diff(model, f"@dump:{tmp_path}/dump.npz").outputs[0].top1 == top1


def test_a_quantised_faults_figures_keep_the_sign_of_its_error(tmp_path):
    graph = """(int8[4] x) => (int8[4] y) {
        d = DequantizeLinear(x, s) n = Neg(d) y = QuantizeLinear(n, s, z)
    }"""
    x = np.int8([30, -40, 0, 0])
    np.savez(tmp_path / "dump.npz", x=x, y=x[::-1])
    (fault,) = diff(
        onnx_model(graph, s=np.float32(0.1), z=np.int8(0)), f"@dump:{tmp_path}/dump.npz"
    ).faults
    assert (fault.error.snr, fault.error.cosine) == pytest.approx(
        (-3.0103, 0), abs=1e-4
    )  # likewise


def test_float16_is_not_put_down_to_the_order_of_operations():
    ends, w = (
        "(float[4, 16] x) => (float[4, 16] y)",
        np.linspace(-1, 1, 256, dtype="f4").reshape(16, 16),
    )
    a = onnx_model(f"{ends} {{ y = MatMul(x, w) }}", w=w)
    halved = "h = Cast<to = 10>(x) p = MatMul(h, w) y = Cast<to = 1>(p)"
    text = str(diff(a, onnx_model(f"{ends} {{ {halved} }}", w=w.astype("f2"))))
    assert "rounding to 16-bit floats" in text and "order of operations" not in text


def test_an_infinite_error_of_a_quantised_tensor_is_printed():
    assert "up to inf" in error_stats(np.float32([np.nan, 1]), np.float32([0, 1]), 0.5).in_full
