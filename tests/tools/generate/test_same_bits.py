"""However and wherever a decoder reads its tokens, the logits have the same bytes."""

import functools
from itertools import pairwise

import numpy as np
import pytest

from samebits import LanguageModel, Session, generate
from samebits.backends.native import host_isas
from samebits.tools.generate.folder import ModelFolder
from tests.support import corpus, decoders
from tests.support.checks import assert_floats_agree, assert_same_bits
from tests.support.command import samebits
from tests.support.marks import skip_if_missing
from tests.tools.compile.machines import MACHINES, PROGRAMS, linux_example
from tests.tools.compile.test_state import answers, line
from tests.tools.generate.peer import PeerDecoder

TINY = [f"{exporter}-{x}" for exporter in ("genai", "optimum") for x in ("int4", "fp32")]
REAL = "smol_int4", "smol_fp32"
TOKENS = np.random.default_rng(0).integers(decoders.VOCABULARY, size=21).tolist()
AT_ONCE, IN_TWO, IN_CHUNKS, ONE_BY_ONE = [0, 21], [0, 2, 21], [0, 3, 4, 21], range(22)
STATE = {"past_key_values.*": "present.*"}


def models(*usual):
    """Each compilation takes seconds, so all but the `usual` models are slow tests."""
    names = (pytest.param(x, marks=[pytest.mark.slow] * (x not in usual)) for x in (*TINY, *REAL))
    return pytest.mark.parametrize("name", list(names))


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def find(name):
        if name in TINY:
            return decoders.write_decoder(tmp_path_factory.mktemp(name), *name.split("-"))
        return corpus.exported_folder(name)

    return find


@pytest.fixture
def folder(folder_of, name):
    return folder_of(name)


def logits_of(model, cuts):
    model.reset()
    return np.concatenate([model.read(TOKENS[start:end]) for start, end in pairwise(cuts)])


@functools.cache
def reference_logits(folder):
    return logits_of(LanguageModel(folder, backend="reference", all_logits=True), AT_ONCE)


def check(folder, *ways, **options):
    model = LanguageModel(folder, all_logits=True, **options)
    for cuts in ways:
        assert_same_bits([logits_of(model, cuts)], [reference_logits(folder)])


@pytest.mark.parametrize("name", TINY)
def test_the_reference_agrees_with_onnx_runtime(folder):
    peer = PeerDecoder(ModelFolder(folder).model, decoders.HEAD)
    assert_floats_agree([reference_logits(folder)], [peer.read(TOKENS)])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["genai-int4", "optimum-fp32"])
@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_portable_floats(folder, backend, request):
    if backend == "gpu":
        request.getfixturevalue("like_a_phone")
    reference, compiled = (
        LanguageModel(folder, backend=name, floats="portable", all_logits=True)
        for name in ("reference", backend)
    )
    expected = logits_of(reference, AT_ONCE)
    assert (expected != reference_logits(folder)).any()
    assert_same_bits([logits_of(compiled, IN_CHUNKS)], [expected])
    texts = (generate(x, "Once", max_tokens=5, seed=3, raw=True) for x in (reference, compiled))
    assert len({(x.text, x.logits_hash) for x in texts}) == 1


@models("genai-int4", "optimum-fp32")
@pytest.mark.parametrize("threads", [1, 2, 3])
def test_at_once_in_chunks_and_token_by_token(folder, threads):
    check(folder, AT_ONCE, IN_CHUNKS, ONE_BY_ONE, threads=threads)


@models("genai-int4")
def test_only_the_last_logits(folder):
    rows = [end - 1 for end in IN_CHUNKS[1:]]
    assert_same_bits(
        [logits_of(LanguageModel(folder), IN_CHUNKS)], [reference_logits(folder)[rows]]
    )


@models("genai-int4")
def test_in_a_padded_batch(folder):
    check_padded_batch(folder, "cpu")


@pytest.mark.parametrize("name", TINY)
def test_in_a_padded_batch_on_the_reference(folder):
    check_padded_batch(folder, "reference")


def check_padded_batch(folder, backend):
    """A model with `position_ids` is padded on the left. GroupQueryAttention wants the right."""
    session = Session(ModelFolder(folder).model, backend=backend, state=STATE)
    names = [x.name for x in session.inputs]
    lengths, longest = np.array([5, 17, 1]), 17
    mask = np.arange(longest) < lengths[:, None]
    mask = mask[:, ::-1] if "position_ids" in names else mask
    positions, found = np.maximum(mask.cumsum(1) - 1, 0), []
    # The prompts, and then two steps in which each sequence has its own length.
    for step in range(3):
        ids = np.array(TOKENS)[positions]
        feed = {"input_ids": ids, "attention_mask": mask.astype(int), "position_ids": positions}
        logits = session.run({name: feed[name] for name in names})["logits"]
        is_real = mask[:, -ids.shape[1] :]
        found.append((logits[is_real], reference_logits(folder)[positions[is_real]]))
        mask, positions = np.pad(mask, [(0, 0), (0, 1)], constant_values=1), lengths[:, None] + step
    assert_same_bits(*zip(*found))


@models("genai-int4")
@pytest.mark.parametrize("isa", [isa.name for isa in host_isas()[:-1]])
def test_on_other_instruction_sets(folder, isa, monkeypatch):
    monkeypatch.setenv("SAMEBITS_ISA", isa)
    check(folder, IN_TWO)


@models(*TINY)
def test_in_chunks_on_the_reference(folder):
    check(folder, IN_CHUNKS, backend="reference")


@models("genai-int4")
def test_on_the_gpu(folder, device):
    check(folder, IN_TWO, backend="gpu")


@models("genai-int4")
def test_in_an_arm64_library_under_qemu(folder, tmp_path):
    """One library has kernels for NEON, the dot product and i8mm, and each processor picks one."""
    machines = [MACHINES[name] for name in ("cortex-a53", "cortex-a76", "i8mm")]
    skip_if_missing(machines[0].missing)
    model, lines = ModelFolder(folder).model, []
    names = [x.name for x in Session(model, state=STATE).inputs]
    for start, end in pairwise(IN_CHUNKS):
        feed = {
            "input_ids": TOKENS[start:end],
            "attention_mask": [1] * end,
            "position_ids": range(start, end),
        }
        lines.append(line({name: np.array([feed[name]]) for name in names}))
    options = ["--state", "past_key_values.*=present.*", "--target", "linux-arm64"]
    options += (word for name in names for word in ("--shape", f"{name}=1x1..{len(TOKENS)}"))
    done = samebits("compile", model, *options, "-o", tmp_path / "out")
    assert done.status == 0, done.stderr
    app, env = linux_example(machines[0].platform, tmp_path / "out", tmp_path, PROGRAMS / "steps.c")
    expected = reference_logits(folder)
    for machine in machines:
        found = bytes.fromhex("".join(answers([*machine.command, app], lines, tmp_path, env)))
        assert_same_bits([np.frombuffer(found, np.float32).reshape(expected.shape)], [expected])
