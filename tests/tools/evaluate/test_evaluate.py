import shlex
import tracemalloc

import numpy as np
import onnx
import pytest
from PIL import Image

from samebits import InputError
from samebits.inputs.images import Preprocessing
from samebits.tools.evaluate import evaluate
from tests.support import corpus
from tests.support.command import samebits
from tests.support.onnx_models import onnx_model
from tests.tools.quantize.models import identity, normal, saved

SCORES = np.float32([[3, 1, 0], [0, 2, 1], [0, 1, 5], [1, 0.9, 0]])


def test_agreement_is_counted_and_the_worst_sample_goes_to_diff(tmp_path):
    first = saved(tmp_path, identity(3))
    graph = "(float[1, 3] in) => (float[1, 3] out) { out = Min(in, cap) }"
    second = saved(tmp_path, onnx_model(graph, cap=np.float32([[0.5, 2, 2]])), "the other.onnx")
    np.savez_compressed(tmp_path / "data.npz", x=SCORES, y=[0, 1, 2, 1])
    found = samebits(
        "eval", first, f"{second}@reference", "--data", tmp_path / "data.npz", "--json"
    ).json
    assert found["samples"] == 4
    assert [(x["runner"], x["correct"]) for x in found["results"]] == [
        ("onnxruntime", 3),
        ("reference", 3),
    ]
    agreement = found["results"][1]["agreement"]
    assert [agreement[key] for key in ("identical", "flips", "largest_difference")] == [1, 2, 3]
    assert [x["index"] for x in agreement["worst"]] == [0, 3, 2]
    assert np.array_equal(np.load(agreement["worst"][1]["input"])["x"], SCORES[3:])
    assert samebits(*shlex.split(agreement["worst"][0]["diff"])[1:]).status == 1


def test_a_folder_of_ordinary_pictures(tmp_path):
    """The model names the strongest colour in the top row."""
    graph = """(float[1, 3, 2, 2] x) => (float[1, 3] y) {
        top = Slice(x, zero, one, two)
        y = ReduceMean<keepdims = 0>(top, pixels)
    }"""
    model = saved(tmp_path, onnx_model(graph, zero=[0], one=[1], two=[2], pixels=[2, 3]))
    red, green, blue = (tmp_path / "data" / name for name in ("red", "green", "blue"))
    for folder in (red, green / "deeper", blue, tmp_path / "data/.thumbnails"):
        folder.mkdir(parents=True)
    Image.new("L", (5, 3), 99).save(red / "grey.bmp")  # a tie goes to the first class
    Image.new("RGBA", (4, 4), (200, 0, 0, 128)).save(red / "alpha.PNG")
    Image.new("RGB", (4, 4), "green").convert("P").save(
        green / "deeper/p.png", transparency=b"\x80"
    )
    upside_down = Image.new("RGB", (32, 32), "red")
    upside_down.paste("blue", (0, 16, 32, 32))
    (exif := Image.Exif())[0x0112] = 3
    upside_down.save(blue / "rotated.JPEG", exif=exif)
    (blue / "cut.jpg").write_bytes((blue / "rotated.JPEG").read_bytes()[:300])
    (blue / "gone.png").symlink_to("nowhere")
    for stray in ("notes.txt", "._rotated.JPEG"):
        (blue / stray).write_text("no picture")
    (tmp_path / "labels.txt").write_bytes("red\r\ngreen\r\nblue\r\n".encode("utf-8-sig"))

    arguments = "eval", f"{model}@reference", "--data", tmp_path / "data"
    outcome = samebits(*arguments, "--labels", tmp_path / "labels.txt")
    assert (
        "4 samples (2 more could not be used)" in outcome.stdout and "4 (100.0%)" in outcome.stdout
    )
    assert all(name in outcome.stderr for name in ("cut.jpg", "gone.png", "notes.txt"))
    assert len(outcome.stderr.splitlines()) == 3
    assert samebits(*arguments, "--json").json["results"][0]["correct"] == 1  # in sorted order


def test_numbered_folders_of_arrays(tmp_path):
    model = saved(tmp_path, identity(12))
    for label in (2, 10):
        (tmp_path / f"data/{label}").mkdir(parents=True)
        np.save(tmp_path / f"data/{label}/a.npy", np.eye(12)[label])
    np.save(tmp_path / "data/2/short.npy", np.zeros(5))
    np.save(tmp_path / "data/unlabelled.npy", np.zeros((1, 12)))
    report = evaluate(f"{model}@reference", tmp_path / "data")
    assert (report.samples, report.results[0].correct, report.results[0].labelled) == (3, 2, 2)
    assert "[1, 5]" in report.unreadable[0].reason


def test_pixels_in_arrays_need_a_scale_and_labels_may_be_one_hot(tmp_path):
    model = f"{saved(tmp_path, identity(3))}@reference"
    np.savez(
        tmp_path / "data.npz", x=np.asfortranarray(SCORES, np.uint8), y=np.eye(3)[[0, 1, 2, 0]]
    )
    with pytest.raises(InputError, match="--scale"):
        evaluate(model, tmp_path / "data.npz")
    results = [
        evaluate(model, tmp_path / "data.npz", preprocessing=Preprocessing(scale=scale)).results[0]
        for scale in (1, -1)
    ]
    assert [x.correct for x in results] == [4, 0]


@pytest.mark.parametrize(
    "data, message",
    [
        ({"a": SCORES, "b": SCORES}, "Name each array after its input"),
        ({"x": SCORES, "y": [0, 1]}, "'x' has 4, 'y' has 2"),
        ({"x": SCORES[:0]}, "holds no samples"),
        ({"x": SCORES.T}, r"no sample can be used. The first is data\[0\]"),
        ("absent.npz", "Check the path"),
        ("model.onnx", "cannot read the arrays"),
    ],
)
def test_bad_data_is_explained(tmp_path, data, message):
    model = saved(tmp_path, identity(3))
    with pytest.raises(InputError, match=message):
        evaluate(f"{model}@reference", tmp_path / data if isinstance(data, str) else data)


def test_an_archive_is_never_held_whole(tmp_path):
    model, x = f"{saved(tmp_path, identity(16384))}@reference", normal(640, 16384)
    np.savez(tmp_path / "data.npz", x=x)
    evaluate(model, {"x": x[:1]})  # so that imports do not count
    tracemalloc.start()
    assert evaluate(model, tmp_path / "data.npz").samples == 640
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < x.nbytes / 3


def test_keyword_spotting_gives_the_published_accuracy():
    model, data = corpus.model("kws_int8"), corpus.shared("models/inputs/kws_mlperf_1000.npz")
    exact, delegated = evaluate([f"{model}@litert-ref", f"{model}@litert"], data).results
    assert (exact.correct, delegated.agreement.different) == (901, 368)


def test_nan_scores_name_no_class(tmp_path):
    first = saved(tmp_path, identity(3))
    graph = "(float[1, 3] x) => (float[1, 3] y) { y = Sqrt(x) }"
    second = saved(tmp_path, onnx_model(graph), "root.onnx")
    data = {"x": np.float32([[-1, -2, -3], [4, 1, -1], [4, 1, 0]]), "y": [0, 0, 0]}
    report = evaluate([f"{first}@reference", f"{second}@reference"], data)
    assert [(x.correct, x.with_nan) for x in report.results] == [(3, 0), (1, 2)]
    agreement = report.results[1].agreement
    assert (agreement.flips, *agreement.sqnr.values()) == (2, -np.inf)
    assert "gives NaN for 2" in report.notices[0]


def test_flips_are_counted_in_outputs_that_pair_up(tmp_path):
    body = "{ a = Identity(x)  b = Neg(x) }"
    models = [
        saved(tmp_path, onnx_model(f"(float[3] x) => (float[3] {p}, float[3] {q}) {body}"), p)
        for p, q in ("ab", "ba")
    ]
    report = evaluate([f"{model}@reference" for model in models], {"x": SCORES})
    assert report.results[1].agreement.flips == 0


def class_folders(root, *names):
    """With one sample in each, which `identity(3)` gives the folder's position as its class."""
    for position, name in enumerate(names):
        (root / name).mkdir(parents=True)
        np.save(root / name / "a.npy", np.eye(3)[position])
    return root


def test_it_says_how_it_numbered_the_folders(tmp_path):
    data = class_folders(tmp_path / "data", "Zebra", "class10", "class2")
    done = samebits("eval", f"{saved(tmp_path, identity(3))}@reference", "--data", data, "--json")
    assert "0 'Zebra', 1 'class10', 2 'class2'" in done.stderr
    assert done.json["classes"] == ["Zebra", "class10", "class2"]
    assert done.json["results"][0]["correct"] == 3


def test_linked_folders_are_read_once_and_bad_links_are_named(tmp_path):
    data = class_folders(tmp_path / "data", "a", "b", "c")
    elsewhere = class_folders(tmp_path / "elsewhere", "more")
    links = {"a/linked": elsewhere, "a/twice": elsewhere, "b/up": data, "around": tmp_path}
    for name, target in (links | {"c/gone": "nowhere", "c/self": "self"}).items():
        (data / name).symlink_to(target)
    (elsewhere / "more/back").symlink_to(data / "a")
    report = evaluate(f"{saved(tmp_path, identity(3))}@reference", data)
    assert (report.samples, report.results[0].correct, report.classes) == (4, 4, ("a", "b", "c"))
    assert "around and 3 more" in report.notices[0]
    assert "a broken link" in report.notices[1] and "gone and 1 more" in report.notices[1]


@pytest.mark.parametrize(
    ("folders", "labels", "reason"),
    [
        ("123", "", "has the label 3"),
        ("ac", "", "2 folders cannot number"),
        ("ac", "abcd", "4 labels were given"),
    ],
)
def test_there_is_no_accuracy_for_labels_that_are_not_the_models(tmp_path, folders, labels, reason):
    data = class_folders(tmp_path / "data", *folders)
    report = evaluate(f"{saved(tmp_path, identity(3))}@reference", data, labels=list(labels))
    assert report.results[0].accuracy is None and reason in report.notices[-1]


def test_labels_number_names_in_y_and_leave_numbered_folders_alone(tmp_path):
    model, labels = f"{saved(tmp_path, identity(3))}@reference", ["yes", "no", "up, above"]
    for data in ({"x": np.eye(3), "y": ["yes", "no", "up"]}, class_folders(tmp_path / "d", *"012")):
        assert evaluate(model, data, labels=labels).results[0].correct == 3
    assert "were not used" in evaluate(model, {"x": SCORES}, labels=labels).notices[0]


def test_models_in_memory_and_a_bare_runner():
    model = onnx.ModelProto.FromString(identity(3))
    report = evaluate([model, "@reference", identity(3)], {"x": SCORES, "y": [0, 1, 2, 1]})
    assert [x.runner for x in report.results] == ["onnxruntime", "reference", "onnxruntime"]
    assert {(x.model, x.correct) for x in report.results} == {("the onnx model", 3)}
    assert evaluate(identity(3), {"x": SCORES}).samples == 4


def test_one_model_has_no_worst_samples_to_save(tmp_path):
    report = evaluate(
        f"{saved(tmp_path, identity(3))}@reference", {"x": SCORES}, save_worst=tmp_path
    )
    assert "no sample was saved" in report.notices[0]
