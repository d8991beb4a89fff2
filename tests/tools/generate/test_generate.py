"""The command and the function, on folders as the exporters write them."""

import json
import pickle
import shutil
import sys
from functools import partial

import numpy as np
import onnx
import pytest

import samebits as package
from samebits import InputError, LanguageModel, generate
from samebits.backends.native import chosen_isa
from samebits.numerics.hashing import tensor_hash
from samebits.tools.generate import language_model
from samebits.tools.generate.folder import ModelFolder
from tests.support.checks import assert_same_bits
from tests.support.command import samebits
from tests.support.decoders import CONTEXT, HEAD, VOCABULARY, byte_tokenizer, write_decoder
from tests.support.onnx_models import onnx_model
from tests.tools.generate.peer import PeerDecoder

# Most tests here use the reference, which has nothing to compile.
QUICK = "--prompt", "Hi", "--max-tokens", 3, "--backend", "reference"
on_reference = partial(generate, backend="reference")


@pytest.fixture(scope="module")
def genai(tmp_path_factory):
    return write_decoder(tmp_path_factory.mktemp("genai"))


@pytest.fixture(scope="module")
def optimum(tmp_path_factory):
    return write_decoder(tmp_path_factory.mktemp("optimum"), "optimum", "fp32")


@pytest.fixture
def folder(optimum, tmp_path):
    """A copy to change."""
    return shutil.copytree(optimum, tmp_path / "copy")


def encoded(text):
    return byte_tokenizer().encode(text).ids


@pytest.mark.parametrize("exporter", ["genai", "optimum"])
def test_the_command_gives_onnx_runtimes_tokens(exporter, request):
    folder = request.getfixturevalue(exporter)
    options = "--max-tokens", 6, "--backend", "cpu" if exporter == "genai" else "reference"
    found = samebits("generate", folder, "--prompt", "Hé", *options, "--json").json
    assert found["prompt_tokens"] == encoded("<s>user: Hé<turn>assistant: ")
    peer = PeerDecoder(ModelFolder(folder).model, HEAD)
    assert found["tokens"] == peer.greedy(found["prompt_tokens"], 6)
    assert found["text"] == byte_tokenizer().decode(found["tokens"])
    assert found["stop"] == "max_tokens"
    assert found["isa"] == (chosen_isa().name if exporter == "genai" else None)
    assert min(found["tokens_per_second"], found["prompt_tokens_per_second"]) > 0


def test_one_seed_gives_one_text(genai):
    model, shown = LanguageModel(genai), []
    options = {"max_tokens": 8, "temperature": 0.9, "top_k": 100, "top_p": 0.95, "raw": True}
    first = generate(model, "Once", seed=7, on_text=shown.append, **options)
    assert first.tokens == [197, 182, 19, 33, 197, 34, 117, 248]
    assert "".join(shown) == first.text and len(shown) > 1
    assert generate(model, "Once", seed=8, **options).tokens != first.tokens
    again = LanguageModel(genai, backend="reference", all_logits=True)
    rows = again.read(first.prompt_tokens + first.tokens[:-1])[-8:]
    assert first.logits_hash == tensor_hash(rows)


def test_a_copy_goes_on_from_the_same_tokens_and_settings(folder, monkeypatch):
    monkeypatch.chdir(folder)
    model = LanguageModel(".", backend="reference")
    monkeypatch.chdir(folder.parent)
    model.read([5, 9, 2])
    copy = pickle.loads(pickle.dumps(model))
    assert_same_bits([copy.read([7, 1])], [model.read([7, 1])])
    assert copy.tokens == [5, 9, 2, 7, 1]
    (folder / "chat_template.jinja").write_text("another")
    assert generate(copy, "a", max_tokens=1).prompt_tokens == encoded("<s>user: a<turn>assistant: ")


def test_the_text_cannot_command_the_terminal(genai):
    arguments = "generate", genai, "--prompt", "", "--raw", "--temperature", 99, "--seed", 1
    text, done = samebits(*arguments, "--json").json["text"], samebits(*arguments)
    controls = {chr(code) for code in range(32)} - {"\n", "\t"}
    assert controls & set(text) and not controls & set(done.stdout)
    assert {x for x in text if x.isprintable()} <= set(done.stdout) and "logits" in done.stderr
    assert f"{generate(genai, '', raw=True, temperature=99, seed=1)}\n" == done.stdout


def test_any_of_the_end_tokens_ends_the_text(folder):
    tokens = on_reference(folder, "Hi", max_tokens=6, seed=1).tokens
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, tokens[3]]}))
    result = on_reference(folder, "Hi", seed=1)
    assert (result.tokens, result.stop) == (tokens[:4], "end")
    assert result.text == byte_tokenizer().decode(tokens[:3])


def test_the_context(genai):
    result = generate(genai, "x" * (CONTEXT - 2), raw=True)
    assert (len(result.tokens), result.stop) == (2, "context")
    done = samebits("generate", genai, "--raw", "--prompt", "x" * CONTEXT)
    assert done.status == 2 and "has 96 tokens, but the model's context holds 96" in done.stderr
    with pytest.raises(InputError, match="97 tokens"):
        LanguageModel(genai).read([5] * (CONTEXT + 1))


def test_messages(folder):
    messages = [{"role": "system", "content": "a"}, {"role": "user", "content": "b"}]
    found = on_reference(folder, messages, max_tokens=1)
    assert found.prompt_tokens == encoded("<s>system: a<turn>user: b<turn>assistant: ")
    assert found.tokens_per_second is None
    (folder / "tokenizer_config.json").unlink()
    assert on_reference(folder, "b", max_tokens=1).prompt_tokens == encoded("b")
    with pytest.raises(InputError, match="need a chat template"):
        on_reference(folder, messages)


def test_a_long_prompt_is_read_in_chunks(genai, monkeypatch):
    tokens = list(range(30))
    expected = LanguageModel(genai).read(tokens)
    monkeypatch.setattr(language_model, "CHUNK", 8)
    model, runs = LanguageModel(genai), []
    run = model._session.run
    monkeypatch.setattr(model._session, "run", lambda feed: runs.append(run(feed)) or runs[-1])
    assert_same_bits([model.read(tokens)], [expected])
    assert [y["logits"].shape for y in runs] == [(1, 1, VOCABULARY)] * 4


def test_a_failed_read_changes_nothing(genai):
    model = LanguageModel(genai)
    expected = model.read([4, 5])
    model.reset()
    model.read([4])
    for wrong in ([], [-1], [0.5], [[5]], "a", [VOCABULARY], [2**70]):
        with pytest.raises(InputError):
            model.read(wrong)
    assert_same_bits([model.read([5])], [expected])


def test_nor_does_one_that_is_interrupted(optimum, monkeypatch):
    monkeypatch.setattr(language_model, "CHUNK", 2)
    model = LanguageModel(optimum, backend="reference", all_logits=True)
    expected, run = model.read([4, 5, 6])[1:], model._session.run

    def interrupted(inputs):
        run(inputs)
        raise KeyboardInterrupt

    model.reset()
    model.read([4])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(model._session, "run", interrupted)
        model.read([7, 8, 9])
    assert_same_bits([model.read([5, 6])], [expected])
    assert model.tokens == [4, 5, 6]


def test_a_model_that_quantises_all_of_a_runs_tokens_together(folder):
    """As ONNX Runtime's `quantize_dynamic` writes it, and so transformers.js's 8-bit files."""
    graph = (model := onnx.load(path := folder / "onnx/model.onnx")).graph
    next(node for node in graph.node if node.output == ["logits"]).output[0] = "real"
    graph.node.append(onnx.helper.make_node("DynamicQuantizeLinear", ["real"], ["q", "s", "z"]))
    graph.node.append(onnx.helper.make_node("DequantizeLinear", ["q", "s", "z"], ["logits"]))
    onnx.save(model, path)
    model, tokens = LanguageModel(folder, backend="reference", all_logits=True), [4, 5, 6]
    at_once = model.read(tokens)
    model.reset()
    assert_same_bits([np.concatenate([model.read([x]) for x in tokens])], [at_once])


def without_cache(graph):
    for x in [x for x in graph.input if x.name.startswith("past")]:
        empty = np.zeros((1, 2, 0, HEAD), np.float32)
        graph.initializer.append(onnx.numpy_helper.from_array(empty, x.name))
        graph.input.remove(x)
    del graph.output[1:]


def for_one_token(graph):
    for x in (graph.input[0], graph.input[2], graph.output[0]):
        x.type.tensor_type.shape.dim[1].dim_value = 1


def merged(graph):
    """As Optimum merges a decoder without a cache and one with."""
    branch = onnx.helper.make_graph(graph.node, "branch", [], graph.output)
    choice = onnx.helper.make_node(
        "If",
        ["use_cache_branch"],
        [y.name for y in graph.output],
        then_branch=branch,
        else_branch=branch,
    )
    del graph.node[:]
    graph.node.append(choice)
    graph.input.append(onnx.helper.make_tensor_value_info("use_cache_branch", 9, [1]))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("decoder_model", without_cache),
        ("decoder_with_past_model", for_one_token),
        ("decoder_model_merged", merged),
    ],
)
def test_optimums_older_files(folder, name, change):
    options = {"raw": True, "max_tokens": 2}
    expected = on_reference(folder, "Hi", **options)
    change((model := onnx.load(path := folder / "onnx/model.onnx")).graph)
    onnx.save(model, folder / f"onnx/{name}.onnx")
    path.rename(path.with_name("model_q4.onnx"))
    assert on_reference(folder, "Hi", **options).logits_hash == expected.logits_hash


def test_a_variant_is_chosen_by_its_path(folder):
    (folder / "onnx/model.onnx").rename(chosen := folder / "onnx/model_q4.onnx")
    (folder / "onnx/model_fp16.onnx").touch()
    assert "onnx/model_fp16.onnx, onnx/model_q4.onnx" in samebits("generate", folder, *QUICK).stderr
    assert samebits("generate", chosen, *QUICK).status == 0


def test_the_names_in_genais_configuration(folder):
    names = {
        "inputs": {"input_ids": "ids", "past_key_names": "k%d_in"},
        "outputs": {"present_key_names": "k%d_out"},
    }
    (folder / "genai_config.json").write_text(json.dumps({"model": {"decoder": names}}))
    files = ModelFolder(folder)
    assert files.tensor_name("inputs", "input_ids") == "ids"
    found = map(files.present_name, ["k12_in", "past_conv.3", "ids"])
    assert list(found) == ["k12_out", "present_conv.3", None]


OTHER = "(int64[B,N] input_ids, float[B,N] image) => (float[B,N] {0}) {{ {0} = Relu(image) }}"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", None, "has neither genai_config.json nor config.json"),
        ("config.json", b"{", "config.json is not JSON"),
        ("config.json", b"\xff", "config.json is not UTF-8"),
        ("config.json", b'{"n_positions": "many"}', "n_positions in"),
        ("config.json", b'{"is_encoder_decoder": true}', "an encoder and a decoder"),
        ("generation_config.json", b'{"eos_token_id": ["x"]}', "eos_token_id in"),
        ("genai_config.json", b'{"model": {"decoder": {"filename": "a.onnx"}}}', "lacks a.onnx"),
        ("genai_config.json", b'{"model": {"decoder": {"filename": "../a"}}}', "filename in"),
        ("tokenizer.json", None, "lacks tokenizer.json"),
        ("tokenizer.json", b"[]", "tokenizer.json is damaged"),
        ("tokenizer_config.json", b'{"chat_template": 3}', "chat_template in"),
        (
            "chat_template.jinja",
            b"{{ a.b }}",
            "'a' is undefined. Correct the template, or pass --raw",
        ),
        ("chat_template.jinja", b"", "the prompt has no tokens"),
        ("onnx/model.onnx", None, "has no .onnx file"),
        ("onnx/model.onnx", onnx_model(OTHER.format("y")), "and give 'logits'"),
        ("onnx/model.onnx", onnx_model(OTHER.format("logits")), "follow from the text: image"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_folder_that_is_wrong(folder, name, content, message):
    (folder / name).unlink() if content is None else (folder / name).write_bytes(content)
    done = samebits("generate", folder, *QUICK)
    assert (done.status, done.stdout) == (2, "") and message in done.stderr


def test_wrong_arguments(genai):
    for prompt, options in [(3, {}), ([], {}), ("\udcff", {}), ("a", {"max_tokens": 0})]:
        with pytest.raises(InputError):
            generate(genai, prompt, **options)
    with pytest.raises(InputError, match="no folder"):
        generate(genai / "absent", "a")


def test_without_the_extra(genai, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(package.BackendError, match=r'^.*`pip install "samebits\[text\]"`\.$'):
        generate(genai, "a")


def test_with_a_tokenizers_of_another_api(genai, monkeypatch):
    monkeypatch.setattr("tokenizers.__version__", "1.0.1")
    with pytest.raises(package.BackendError, match=r'not 1.0.1. Run `pip install "samebits\[text'):
        generate(genai, "a")
