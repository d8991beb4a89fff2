"""The models that the tools start from, with their inputs."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import numpy_helper

from tests.support import corpus

from . import runtimes, samples, tools
from .samples import channels_first, digits, handwriting, imagenet, log_mel, photographs

MINILM = "Xenova/all-MiniLM-L6-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Most of a small language model is its embedding, so the cut models keep only this many rows.
VOCABULARY = 4096


@dataclass(frozen=True)
class Source:
    write: Callable  # puts the model at the path that it is given
    inputs: Callable  # returns the samples of each input, by name
    suffix: str = ".onnx"
    kind: str = "convolutional"
    classifier: bool = False
    free_shapes: bool = False  # a user has to pass --shape
    constants: tuple = ()  # the inputs for which a user has to pass --const
    feedback: tuple = ()  # (input, output, shape) for each state that the caller carries
    streaming: bool = False  # the file carries its own state


def from_corpus(name):
    return lambda path: shutil.copyfile(corpus.model(name), path)


def from_hub(repository, file):
    return lambda path: shutil.copyfile(hf_hub_download(repository, file), path)


def exported(name):
    def write(path):
        from . import torch_models  # slow to import, and a resumed build seldom needs it

        getattr(torch_models, name)(path)

    return write


def from_tensorflow(name):
    return lambda path: tools.write_with_tensorflow(name, path)


def minilm_two_layers(path):
    whole = onnx.shape_inference.infer_shapes(onnx.load(hf_hub_download(MINILM, "onnx/model.onnx")))
    end = "/encoder/layer.1/output/LayerNorm/Add_1_output_0"
    model = onnx.utils.Extractor(whole).extract_model([i.name for i in whole.graph.input], [end])
    model.graph.node[-1].output[0] = "last_hidden_state"
    model.graph.output[0].CopyFrom(whole.graph.output[0])
    del model.graph.value_info[:]
    (table,) = (t for t in model.graph.initializer if "word_embeddings" in t.name)
    table.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(table)[:VOCABULARY], table.name))
    onnx.save(model, path)


def sentences(vocabulary=None):
    inputs = samples.tokens(MINILM, 16, vocabulary)
    return inputs | {"token_type_ids": np.zeros_like(inputs["input_ids"])}


def micro_features():
    """Like the output of TFLite Micro's audio front end, which lies in 0..26."""
    return np.clip((log_mel(49, 40) + 25) / 2.2, 0, 26).reshape(-1, 1, 1960)


def whisper_features():
    bels = log_mel(100, 80).transpose(0, 2, 1)[:, None] / 10
    return (np.maximum(bels - 1.5, -8) + 4) / 4


def with_states(path, source, inputs):
    """Adds the state that the model itself reaches before each call."""
    call = runtimes.onnx_caller(path)
    states = [{name: np.zeros(shape, np.float32) for name, _, shape in source.feedback}]
    for sample in runtimes.each(inputs)[:-1]:
        outputs = call(sample | states[-1])
        states.append({name: outputs[output] for name, output, _ in source.feedback})
    return inputs | {name: np.stack([state[name] for state in states]) for name in states[0]}


def digit_reader(write, **options):
    return Source(write, lambda: {"rows": digits(1, 28, 28)}, kind="recurrent", **options)


def row_reader(write, **options):
    return Source(write, lambda: {"row": samples.digit_rows()}, kind="streaming", **options)


SOURCES = {
    "mnist": Source(
        from_corpus("mnist_opset8"), lambda: {"Input3": digits(1, 1, 28, 28)}, classifier=True
    ),
    "micro_kws": Source(
        from_corpus("micro_kws_float"),
        lambda: {"serving_default_input:0": micro_features()},
        classifier=True,
    ),
    "mobilenet": Source(
        from_corpus("mobilenet_v2_224_float"), lambda: {"input": imagenet(224)}, classifier=True
    ),
    "resnet18": Source(exported("resnet18"), lambda: {"pixels": imagenet(224)}, classifier=True),
    "text_direction": Source(
        from_corpus("ppocr_v2_cls"),
        lambda: {"x": handwriting(48, 192)},
        classifier=True,
        free_shapes=True,
    ),
    "super_resolution": Source(
        from_corpus("super_resolution_opset10"),
        lambda: {"input": channels_first(photographs(224, 224).mean(-1, keepdims=True) / 255)},
    ),
    "denoiser": Source(
        exported("denoiser"), lambda: {"noisy": channels_first(photographs(32, 48) / 255)}
    ),
    "twins": Source(
        exported("twins"),
        lambda: {"left": digits(1, 1, 28, 28), "right": digits(1, 1, 28, 28, first=100)},
    ),
    "resnet8": Source(
        from_corpus("resnet8_float"),
        lambda: {"input_1": photographs(32, 32)},
        ".tflite",
        classifier=True,
    ),
    "wake_words": Source(
        from_corpus("vww_float"),
        lambda: {"input_1": photographs(96, 96) / 255},
        ".tflite",
        classifier=True,
    ),
    "keywords": Source(
        from_corpus("kws_hybrid"),
        lambda: {"input_1": samples.keywords()},
        ".tflite",
        classifier=True,
    ),
    "anomaly": Source(
        from_corpus("ad_float"),
        lambda: {"input_1": log_mel(49, 128)[:, 20:25].reshape(-1, 1, 640) - 15},
        ".tflite",
        "dense",
    ),
    "signatures": Source(
        from_tensorflow("signatures"),
        lambda: {"rows": digits(1, 28, 28), "row": samples.digit_rows()},
        ".tflite",
        "recurrent",
    ),
    "ultraface": Source(
        from_corpus("ultraface_rfb_320_opset9"),
        lambda: {"input": channels_first((photographs(240, 320) - 127) / 128)},
        kind="detector",
    ),
    "yunet": Source(
        from_corpus("yunet_n_320"),
        lambda: {"input": channels_first(photographs(320, 320)[..., ::-1])},
        kind="detector",
    ),
    "text_detector": Source(
        from_corpus("ppocr_v4_det"),
        lambda: {"x": samples.captions(96, 224)},
        kind="detector",
        free_shapes=True,
    ),
    "lstm": digit_reader(exported("lstm"), classifier=True),
    "gru": digit_reader(exported("gru"), classifier=True),
    "bilstm": digit_reader(exported("bilstm"), classifier=True),
    "fused_lstm": digit_reader(from_corpus("mnist_lstm_float"), suffix=".tflite", classifier=True),
    "stream_lstm": row_reader(
        exported("stream_lstm"), feedback=(("h", "h_out", (1, 1, 20)), ("c", "c_out", (1, 1, 20)))
    ),
    "stream_gru": row_reader(
        exported("stream_gru"),
        feedback=(("cache", "cache_out", (1, 28, 2)), ("h", "h_out", (1, 1, 32))),
    ),
    "variables": row_reader(from_tensorflow("variables"), suffix=".tflite", streaming=True),
    "silero": Source(
        from_corpus("silero_vad"),
        lambda: {"input": samples.speech_frames(), "sr": np.full(samples.COUNT, 16000)},
        kind="streaming",
        free_shapes=True,
        constants=("sr",),
        feedback=(("state", "stateN", (2, 1, 128)),),
    ),
    "minilm": Source(
        from_hub(MINILM, "onnx/model.onnx"), sentences, kind="transformer", free_shapes=True
    ),
    "minilm2": Source(
        minilm_two_layers, lambda: sentences(VOCABULARY), kind="transformer", free_shapes=True
    ),
    "dinov2": Source(exported("dinov2"), lambda: {"pixels": imagenet(98)}, kind="transformer"),
    "whisper": Source(exported("whisper"), lambda: {"mel": whisper_features()}, kind="transformer"),
    "smollm": Source(
        exported("smollm"), lambda: samples.tokens(SMOLLM, 12, VOCABULARY), kind="transformer"
    ),
}
