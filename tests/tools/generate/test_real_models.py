"""Other people's models against ONNX Runtime. docs/generating.md says how to make the folders."""

import json
import shutil
import subprocess
import wave
from pydoc_data.topics import topics

import numpy as np
import pytest
from tokenizers import Tokenizer

from samebits import LanguageModel, Session, generate, quantize
from tests.support.corpus import exported_folder
from tests.tools.generate.peer import PeerDecoder, open_peer

pytestmark = pytest.mark.slow
# ONNX Runtime sums in another order, which moves the activations that a model quantises as it runs.
PERPLEXITY_TOLERANCE = 0.01

HEAD_SIZE = 64  # in all of these
WINDOW, WINDOWS, CHUNK = 1024, 3, 256
TEXT = " ".join((topics["execmodel"] + topics["types"]).split())
SENTENCE = "The weather is cold today, so we will stay at home and read a good book."
RATE, FRAME, HOP, FRAMES, BANDS = 16000, 400, 160, 3000, 80


def perplexity(model, tokens):
    """Each window starts with an empty context."""
    losses = []
    for start in range(0, WINDOW * WINDOWS, CHUNK):
        if start % WINDOW == 0:
            model.reset()
        logits = model.read(tokens[start : start + CHUNK])
        logits -= logits.max(axis=1, keepdims=True)
        right = logits[range(CHUNK), tokens[start + 1 : start + CHUNK + 1]]
        losses.append(np.log(np.exp(logits).sum(axis=1, dtype=np.float64)) - right)
    return np.exp(np.mean(losses))


@pytest.mark.parametrize("name", ["smol_int4", "smol_int8", "smol_fp32"])
def test_perplexity(name):
    """On Python's language reference. With `-s`, this prints the figures."""
    model = LanguageModel(folder := exported_folder(name), all_logits=True)
    tokens = model.encode(TEXT)
    peer = PeerDecoder(folder / "model.onnx", HEAD_SIZE)
    found, expected = perplexity(model, tokens), perplexity(peer, tokens)
    print(f"{name}: {found:.4f}, and {expected:.4f} in ONNX Runtime")
    assert found < 100 and found == pytest.approx(expected, rel=PERPLEXITY_TOLERANCE)


def test_perplexity_with_our_int4_weights(tmp_path):
    theirs, ours = exported_folder("smol_int4"), tmp_path / "ours"
    ignored = shutil.ignore_patterns("model.onnx*")
    shutil.copytree(floats := exported_folder("smol_fp32"), ours, ignore=ignored)
    report = quantize(floats / "model.onnx", ours / "model.onnx", weights="int4")
    assert report.size <= sum(x.stat().st_size for x in theirs.glob("model.onnx*"))
    tokens = (model := LanguageModel(ours, all_logits=True)).encode(TEXT)
    peers = (PeerDecoder(x / "model.onnx", HEAD_SIZE) for x in (ours, theirs))
    found, in_peer, builders = (perplexity(x, tokens) for x in (model, *peers))
    print(f"{found:.4f}, and {in_peer:.4f} in ONNX Runtime. The builder's has {builders:.4f}")
    assert in_peer <= builders and found == pytest.approx(in_peer, rel=PERPLEXITY_TOLERANCE)


@pytest.mark.parametrize("name", ["gpt2", "smol_fp32"])
def test_greedy_text(name):
    found = generate(folder := exported_folder(name), "The history of Rome", max_tokens=64)
    peer = PeerDecoder(folder / "model.onnx", HEAD_SIZE)
    assert len(found.tokens) == 64 and found.tokens == peer.greedy(found.prompt_tokens, 64)


def spoken(text, path):
    if not shutil.which("espeak-ng"):
        pytest.skip("needs espeak-ng")
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", path, text], check=True)
    with wave.open(str(path)) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15
        times = np.arange(len(samples)) / file.getframerate()
    return np.interp(np.arange(0, times[-1], 1 / RATE), times, samples)


def log_mel(samples):
    """Whisper's features. Slaney's scale is linear up to 1 kHz, and logarithmic from there."""
    padded = np.pad(samples, (FRAME // 2, FRAMES * HOP))
    frames = np.lib.stride_tricks.sliding_window_view(padded, FRAME)[::HOP][:FRAMES]
    power = abs(np.fft.rfft(frames * np.hanning(FRAME + 1)[:-1])) ** 2
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2000) / step, BANDS + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * step))
    triangles = zip(edges, edges[1:], edges[2:])
    bins = np.fft.rfftfreq(FRAME, 1 / RATE)
    filters = np.array([np.interp(bins, x, [0, 2 / (x[2] - x[0]), 0]) for x in triangles])
    levels = np.log10(np.maximum(filters @ power.T, 1e-10))
    return np.float32(np.maximum(levels, levels.max() - 8) / 4 + 1)[None]


def transcribed(run_decoder, hidden, prompt, end):
    tokens = []
    while end not in tokens and len(tokens) < 64:
        feed = {"input_ids": np.array([tokens[-1:] or prompt]), "encoder_hidden_states": hidden}
        logits = run_decoder(feed | {"use_cache_branch": np.array([bool(tokens)])})["logits"]
        tokens.append(int(logits[0, -1].argmax()))
    return tokens


def with_cache_by_hand(peer):
    pasts = (x for x in peer.get_inputs() if x.name.startswith("past"))
    cache = {x.name: np.zeros((1, x.shape[1], 0, HEAD_SIZE), np.float32) for x in pasts}

    def run(feed):
        outputs = dict(zip([y.name for y in peer.get_outputs()], peer.run(None, feed | cache)))
        presents = {x: outputs[x.replace("past_key_values", "present")] for x in cache}
        cache.update({x: y for x, y in presents.items() if y.size})
        return outputs

    return run


def test_whisper_transcribes(tmp_path):
    folder = exported_folder("whisper_tiny")
    encoder, decoder = (
        folder / f"onnx/{x}.onnx" for x in ("encoder_model", "decoder_model_merged")
    )
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    marks = "startoftranscript", "en", "transcribe", "notimestamps"
    prompt = [tokenizer.token_to_id(f"<|{mark}|>") for mark in marks]
    end = json.loads((folder / "config.json").read_text())["eos_token_id"]
    features = {"input_features": log_mel(spoken(SENTENCE, tmp_path / "clip.wav"))}

    hidden = Session(encoder).run(features)["last_hidden_state"]
    session = Session(decoder, state={"past_key_values.*": "present.*"})
    tokens = transcribed(session.run, hidden, prompt, end)

    (hidden,) = open_peer(encoder).run(["last_hidden_state"], features)
    assert tokens == transcribed(with_cache_by_hand(open_peer(decoder)), hidden, prompt, end)
    # The tiny model mishears how this synthetic voice starts.
    assert tokenizer.decode(tokens).endswith(SENTENCE.partition(",")[2])
