"""Runs a file in its own runtime with default settings, and measures how well two files agree."""

import re

import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter

ONNX_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(int64)": np.int64}


def run(path, samples, streaming=False):
    """Every output's real values, stacked over the samples.

    A TFLite file's variables are reset before each call unless the model is `streaming`.
    """
    call = onnx_caller(path) if path.suffix == ".onnx" else tflite_caller(path, streaming)
    results = [call(sample) for sample in each(samples)]
    return {name: np.stack([result[name] for result in results]) for name in results[0]}


def each(samples):
    return [dict(zip(samples, map(np.asarray, values))) for values in zip(*samples.values())]


def onnx_caller(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(path, options)
    outputs = [output.name for output in session.get_outputs()]

    def call(sample):
        feed = {i.name: sample[i.name].astype(ONNX_TYPES[i.type]) for i in session.get_inputs()}
        return dict(zip(outputs, session.run(None, feed)))

    return call


def tflite_caller(path, streaming):
    interpreter = Interpreter(str(path), num_threads=1)
    interpreter.allocate_tensors()
    signatures = list(map(interpreter.get_signature_runner, interpreter.get_signature_list()))

    def call(sample):
        if not streaming:
            interpreter.reset_all_variables()
        results = {}
        for signature in signatures:
            outputs = signature(**stored_inputs(signature.get_input_details(), sample))
            for name, details in signature.get_output_details().items():
                results[name] = real(outputs[name], details)
        if not signatures:
            inputs = {details["name"]: details for details in interpreter.get_input_details()}
            for name, value in stored_inputs(inputs, sample).items():
                interpreter.set_tensor(inputs[name]["index"], value)
            interpreter.invoke()
            for details in interpreter.get_output_details():
                results[details["name"]] = real(interpreter.get_tensor(details["index"]), details)
        return results

    return call


def stored_inputs(inputs, sample):
    """The sample in the layouts and types of a TFLite file's inputs."""
    stored = {}
    for name, details in inputs.items():
        value = laid_out(counterpart(name, sample), tuple(details["shape"]))
        scale, zero_point = details["quantization"]
        if scale:
            limits = np.iinfo(details["dtype"])
            value = np.clip(np.rint(value / scale) + zero_point, limits.min, limits.max)
        stored[name] = value.astype(details["dtype"], order="C")
    return stored


def real(value, details):
    scale, zero_point = details["quantization"]
    return (value.astype(np.float32) - zero_point) * scale if scale else value


def counterpart(name, values):
    """The only value, or the one of that name. Converters change a name's punctuation."""
    if len(values) == 1:
        return next(iter(values.values()))
    by_letters = {re.sub(r"[\W_]", "", key): value for key, value in values.items()}
    return by_letters[re.sub(r"[\W_]", "", name)]


def laid_out(value, shape, channel_axis=1):
    """`value` as it is, or with its channels last if that gives it the shape."""
    if value.shape == shape or value.ndim < channel_axis + 2:
        return value.reshape(shape)
    moved = np.moveaxis(value, channel_axis, -1)
    return moved if moved.shape == shape else value.reshape(shape)


def paired_outputs(expected, actual):
    for name, value in actual.items():
        reference = laid_out(counterpart(name, expected), value.shape, channel_axis=2)
        yield reference.astype(np.float64), value.astype(np.float64)


def decibels(expected, actual):
    """The worst output's variance over its mean squared error, from -200 (not finite) to 200."""
    ratios = [
        np.mean((value - reference) ** 2) / (reference.var() + 1e-30)
        for reference, value in paired_outputs(expected, actual)
    ]
    worst = np.clip(np.nan_to_num(np.max(ratios), nan=np.inf), 1e-20, 1e20)
    return round(-10 * float(np.log10(worst)), 1)


def top_1_agreement(expected, actual):
    ((reference, value),) = paired_outputs(expected, actual)
    return round(float(np.mean(reference.argmax(-1) == value.argmax(-1))), 3)
