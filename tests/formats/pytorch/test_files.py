"""Files that are damaged, unsupported or hostile. A trap would only create a marker file."""

import contextlib
import io
import json
import pickle
import zipfile

import pytest

import samebits
from samebits.runners import Job
from samebits.runners.pytorch import PyTorch
from tests.formats.pytorch.programs import Function, array, exported, randn, torch

X = {"inputs_0": array(randn(2, 3))}
GRAPH, WEIGHTS = "models/model.json", "data/weights/model_weights_config.json"


@pytest.fixture(scope="module")
def sound():
    model = Function(
        lambda self, x: self.layer(x).view(x.shape[0] * 2, 2), layer=torch.nn.Linear(3, 4)
    )
    return exported(model, randn(2, 3), dynamic_shapes=(({0: torch.export.Dim("n")},),))


def edited(content, edits):
    """An edit is an entry's new bytes, None to remove it, or a function that changes its JSON."""
    source = zipfile.ZipFile(io.BytesIO(content))
    entries = {name.partition("/")[2]: source.read(name) for name in source.namelist()}
    for name, edit in edits.items():
        if callable(edit):
            edit(parsed := json.loads(entries[name]))
            edit = json.dumps(parsed).encode()
        entries[name] = edit
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, data in entries.items():
            if data is not None:
                archive.writestr(f"model/{name}", data)
    return file.getvalue()


def run(content):
    return samebits.Session(content, backend="reference").run(X)["output"]


def nodes(program):
    return program["graph_module"]["graph"]["nodes"]


class Trap:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return open, (str(self.marker), "w")


def traps(marker):
    """The edits, and the refusal that they meet. Without one, the trap lies where nothing looks."""
    code = f"open({str(marker)!r}, 'w')"
    torch.save(Trap(marker), file := io.BytesIO())
    pickled = file.getvalue()

    def pickled_weights(config):
        for payload in config["config"].values():
            payload.update(use_pickle=True, path_name="trap")

    def an_object(config):
        payload = {"path_name": "opaque_obj_0", "is_param": False, "use_pickle": True}
        config["config"]["trap"] = payload | {"tensor_meta": None}

    def a_size(program):
        meta = program["graph_module"]["graph"]["tensor_values"]["inputs_0"]
        meta["sizes"][0]["as_expr"]["expr_str"] = code

    def a_call(target, **arguments):
        given = [{"name": k, "arg": {"as_string": x}, "kind": 1} for k, x in arguments.items()]
        node = {"target": target, "inputs": given, "outputs": [], "metadata": {}}
        return {GRAPH: lambda program: nodes(program).append(node)}

    def a_name(program):
        signature = program["graph_module"]["module_call_graph"][0]["signature"]
        nodes(program)[0]["name"] = f"x = {code}; y"
        nodes(program)[0]["metadata"]["stack_trace"] = f"\n{code}\n"
        signature["out_spec"] = signature["out_spec"].replace(
            '"context": null', f'"context": "{code}"'
        )

    return {
        "sample inputs": ({"data/sample_inputs/model.pt": pickled}, None),
        "weights": ({WEIGHTS: pickled_weights, "data/weights/trap": pickled}, "pickled tensor"),
        "old weights": ({"data/weights/model.pt": pickled}, "older PyTorch"),
        "object": (
            {
                "data/constants/model_constants_config.json": an_object,
                "data/constants/opaque_obj_0": pickle.dumps(Trap(marker)),
            },
            None,
        ),
        "size": ({GRAPH: a_size}, "expression|guard|function|expects"),
        "guard": ({GRAPH: lambda program: program.update(guards_code=[code])}, "guard"),
        "python": (a_call("torch.os.mkdir", path=str(marker)), "torch.os.mkdir"),
        "torchscript": (
            a_call("torch.ops.aten.save.default", item="", filename=str(marker)),
            "save",
        ),
        "file": (a_call("torch.ops.aten.from_file.default", filename=str(marker)), "from_file"),
        "name": ({GRAPH: a_name}, None),
        "library": ({"data/aotinductor/model/model.so": b"\x7fELF"}, None),
    }


@pytest.mark.parametrize("name", traps(""))
def test_nothing_in_a_file_is_run(sound, tmp_path, name):
    edits, refusal = traps(marker := tmp_path / "marker")[name]
    content = edited(sound, edits)
    for opened in run, lambda content: PyTorch(Job(content)).run(X)[0]:
        if refusal:
            with pytest.raises(samebits.SamebitsError, match=refusal):
                opened(content)
        else:
            assert opened(content).tobytes() == opened(sound).tobytes()
    assert not marker.exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["weights", "object", "size"])
def test_the_traps_work_on_pytorchs_own_loader(sound, tmp_path, name):
    content = edited(sound, traps(marker := tmp_path / "marker")[name][0])
    with contextlib.suppress(Exception):
        torch.export.load(io.BytesIO(content))
    assert marker.exists()


def test_all_unsupported_operators_are_named_with_their_lines():
    class Model(torch.nn.Module):
        def forward(self, x):
            y = torch.linalg.inv(x)
            return self.drop(x), y.lgamma(), x[x > 0]

    model = Model()
    model.drop = torch.nn.Dropout()
    with pytest.raises(samebits.UnsupportedError) as error:
        samebits.Session(torch.export.export(model, (randn(3, 3),)))
    first = Model.forward.__code__.co_firstlineno
    message = str(error.value)
    assert f"aten.linalg_inv, at 'linalg_inv' ({__file__}:{first + 1})" in message
    assert f"aten.lgamma, at 'lgamma' ({__file__}:{first + 2})" in message
    assert "aten.dropout with training on, at 'drop/dropout' (" in message
    assert "aten.index with a result whose shape depends on the data" in message
    assert "model.eval()" in message


def _far_offset(config):
    config["config"]["layer.weight"]["tensor_meta"]["storage_offset"] = {"as_int": 5}


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({GRAPH: lambda x: x["schema_version"].update(major=9)}, "Upgrade samebits"),
        ({GRAPH: None, "data/aotinductor/model/a.so": b""}, "only AOTInductor's machine code"),
        ({GRAPH: b"{"}, "damaged"),
        ({"data/weights/weight_0": None}, "damaged"),
        ({"data/weights/weight_0": b""}, "meta device"),
        ({WEIGHTS: _far_offset}, "damaged"),
    ],
)
def test_a_bad_archive_gets_its_reason(sound, edits, message):
    with pytest.raises(samebits.SamebitsError, match=message):
        run(edited(sound, edits))


def test_a_huge_count_of_windows_is_refused_at_once():
    content = exported(torch.nn.AdaptiveAvgPool1d(2), randn(2, 3))

    def widen(program):
        nodes(program)[0]["inputs"][1]["arg"] = {"as_ints": [2**40]}

    with pytest.raises(samebits.UnsupportedError, match="more than 65,536 results or windows"):
        samebits.Session(edited(content, {GRAPH: widen}), backend="reference")


def test_truncation_and_a_changed_weight_are_noticed(sound):
    archive = zipfile.ZipFile(io.BytesIO(sound))
    weight = archive.read(next(x for x in archive.namelist() if x.endswith("weight_0")))
    for content in sound[: len(sound) // 2], sound.replace(weight, weight[::-1]):
        with pytest.raises(samebits.InvalidModelError, match="damaged or truncated"):
            run(content)


def test_checkpoints_get_the_lines_that_export_them(tmp_path):
    for is_zip in True, False:
        torch.save(
            Trap(tmp_path / "marker"), tmp_path / "a.pt", _use_new_zipfile_serialization=is_zip
        )
        with pytest.raises(
            samebits.InvalidModelError, match=r"(?s)checkpoint.*torch\.export\.save"
        ):
            samebits.Session(tmp_path / "a.pt")
    assert not (tmp_path / "marker").exists()
    with zipfile.ZipFile(tmp_path / "a.keras", "w") as archive:
        archive.writestr("metadata.json", "{}")
    with pytest.raises(samebits.InvalidModelError, match=r"(?s)Keras.*jax\.export"):
        samebits.Session(tmp_path / "a.keras")
