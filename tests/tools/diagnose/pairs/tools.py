"""Other people's tools, called as their manuals say. Each writes `job.target` from `job.model`."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from ai_edge_litert.interpreter import Interpreter
from onnxruntime import quantization
from onnxruntime.quantization import CalibrationMethod, QuantFormat, QuantType

from tests.support import corpus

from . import runtimes
from .samples import photographs


@dataclass(frozen=True)
class Job:
    model: Path
    target: Path
    calibration: dict
    free_shapes: bool

    @property
    def shapes(self):
        return {name: values.shape[1:] for name, values in self.calibration.items()}


@dataclass(frozen=True)
class Tool:
    maker: str
    precision: str  # float32, float16 or quantised
    write: Callable
    suffix: str = ".onnx"


def in_onnx2tf_environment(*arguments, folder):
    """onnx2tf pins all its dependencies and needs a newer Python, so it lives apart."""
    programs = Path(os.environ["ONNX2TF_VENV"], "bin")
    result = subprocess.run(
        [programs / "python", *map(str, arguments)],
        cwd=folder,
        env=os.environ | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    if result.returncode:
        raise RuntimeError((result.stdout + result.stderr).strip()[-400:])


def write_with_tensorflow(name, path):
    script = Path(__file__).with_name("tensorflow_models.py")
    weights = corpus.model("mnist_lstm_float")
    in_onnx2tf_environment("-P", script, name, weights, path, folder=path.parent)


def onnx2tf(variant, *options):
    def write(job):
        arguments = ["-m", "onnx2tf", "-i", "model.onnx", "-o", "out", "-n", *options]
        # Without this, onnx2tf takes every input of three dimensions for channels first.
        if sequences := [name for name, shape in job.shapes.items() if len(shape) == 3]:
            arguments += ["-kat", *sequences]
        if job.free_shapes:
            shapes = [f"{n}:{','.join(map(str, s))}" for n, s in job.shapes.items() if s]
            arguments += ["-ois", *shapes]
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            shutil.copyfile(job.model, folder / "model.onnx")  # it overwrites its input
            # It downloads images for its own checks unless it finds this file.
            images = photographs(128, 128)[:20, 0] / 255
            np.save(folder / "calibration_image_sample_data_20x128x128x3_float32.npy", images)
            for name, values in job.calibration.items() if "-oiqt" in options else ():
                batch = np.concatenate(values)
                file = folder / f"{len(arguments)}.npy"
                np.save(file, np.moveaxis(batch, 1, -1) if batch.ndim == 4 else batch)
                arguments += ["-cind", name, file, "0", "1"]
            in_onnx2tf_environment(*arguments, folder=folder)
            shutil.copyfile(folder / f"out/model_{variant}.tflite", job.target)

    return write


class Reader(quantization.CalibrationDataReader):
    def __init__(self, samples):
        self.samples = iter(runtimes.each(samples))

    def get_next(self):
        return next(self.samples, None)


def preprocessed(job):
    """Scales for each channel need opset 13, and the quantiser asks for its own first pass."""
    model = onnx.load(job.model)
    constants = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in constants]
    if max(entry.version for entry in model.opset_import if not entry.domain) < 13:
        model = onnx.version_converter.convert_version(model, 13)
        model.ir_version = max(model.ir_version, 7)
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    onnx.save(model, job.target)
    quantization.quant_pre_process(job.target, job.target, skip_symbolic_shape=True)
    return job.target


def ort_static(job, **options):
    quantization.quantize_static(preprocessed(job), job.target, Reader(job.calibration), **options)


def ort_dynamic(job, **options):
    extra = {"EnableSubgraph": True, "DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(preprocessed(job), job.target, extra_options=extra, **options)


def ort_four_bit(job):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantiser = MatMulNBitsQuantizer(onnx.load(job.model), block_size=32)
    quantiser.process()
    onnx.save(quantiser.model.model, job.target)


def ort_optimiser(job, level):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.optimized_model_filepath = str(job.target)
    onnxruntime.InferenceSession(job.model, options)


def ort_transformers(job, model_type):
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(job.model), model_type, opt_level=0).save_model_to_file(str(job.target))


def ort_float16(job):
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = OnnxModel(onnx.load(job.model))
    model.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
    model.save_model_to_file(str(job.target))


def common_float16(job):
    from onnxconverter_common.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(job.model)), job.target)


def simplify(job):
    import onnxsim

    onnx.save(onnxsim.simplify(onnx.load(job.model))[0], job.target)


def ai_edge(recipe_name):
    def write(job):
        from ai_edge_quantizer import quantizer, recipe

        tool = quantizer.Quantizer(str(job.model), getattr(recipe, recipe_name)())
        interpreter, samples, data = Interpreter(str(job.model)), runtimes.each(job.calibration), {}
        for key in interpreter.get_signature_list():
            inputs = interpreter.get_signature_runner(key).get_input_details()
            data[key] = [runtimes.stored_inputs(inputs, sample) for sample in samples]
        ranges = tool.calibrate(data) if tool.need_calibration else None
        job.target.write_bytes(tool.quantize(ranges).quantized_model)

    return write


def static(form, activations, **options):
    write = partial(ort_static, quant_format=form, activation_type=activations, **options)
    return Tool("ONNX Runtime, static", "quantised", write)


def dynamic(**options):
    return Tool("ONNX Runtime, dynamic", "quantised", partial(ort_dynamic, **options))


def optimiser(write, **options):
    return Tool("ONNX Runtime, optimisers", "float32", partial(write, **options))


def tflite(maker, precision, write):
    return Tool(maker, precision, write, ".tflite")


def published(name, precision="quantised", suffix=".tflite"):
    return Tool(
        "published", precision, lambda job: shutil.copyfile(corpus.model(name), job.target), suffix
    )


def published_minilm(job):
    from huggingface_hub import hf_hub_download

    file = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    shutil.copyfile(file, job.target)


def pytorch(name):
    def write(job):
        from . import torch_models

        getattr(torch_models, name)(job.target)

    return Tool("PyTorch", "float32", write)


def tensorflow(name, precision="float32"):
    return tflite("TensorFlow", precision, lambda job: write_with_tensorflow(name, job.target))


QDQ, OPERATORS = QuantFormat.QDQ, QuantFormat.QOperator
INT8, UINT8 = QuantType.QInt8, QuantType.QUInt8
THROUGH_TENSORFLOW = ("-tb", "tf_converter", "-osd", "-coion")

TOOLS = {
    "onnx2tf": tflite("onnx2tf", "float32", onnx2tf("float32")),
    "onnx2tf-unrolled": tflite("onnx2tf", "float32", onnx2tf("float32", "-eru")),
    "onnx2tf-float16": tflite("onnx2tf", "float16", onnx2tf("float16")),
    "onnx2tf-dynamic": tflite("onnx2tf", "quantised", onnx2tf("dynamic_range_quant", "-odrqt")),
    "onnx2tf-int8": tflite("onnx2tf", "quantised", onnx2tf("full_integer_quant", "-oiqt")),
    "onnx2tf-tf": tflite("onnx2tf", "float32", onnx2tf("float32", *THROUGH_TENSORFLOW)),
    "onnx2tf-tf-float16": tflite("onnx2tf", "float16", onnx2tf("float16", *THROUGH_TENSORFLOW)),
    "onnx2tf-tf-dynamic": tflite(
        "onnx2tf", "quantised", onnx2tf("dynamic_range_quant", "-odrqt", *THROUGH_TENSORFLOW)
    ),
    "onnx2tf-tf-int8": tflite(
        "onnx2tf", "quantised", onnx2tf("full_integer_quant", "-oiqt", *THROUGH_TENSORFLOW)
    ),
    "qdq": static(QDQ, INT8),
    "qdq-channels": static(QDQ, INT8, per_channel=True),
    "qdq-uint8": static(QDQ, UINT8, per_channel=True, reduce_range=True),
    "qdq-int16": static(QDQ, QuantType.QInt16, per_channel=True),
    "qdq-percentile": static(
        QDQ, INT8, per_channel=True, calibrate_method=CalibrationMethod.Percentile
    ),
    "qdq-matmuls": static(QDQ, INT8, per_channel=True, op_types_to_quantize=["MatMul", "Gemm"]),
    "qoperator": static(OPERATORS, UINT8, weight_type=UINT8),
    "qoperator-channels": static(OPERATORS, UINT8, per_channel=True),
    "dynamic": dynamic(),
    "dynamic-uint8": dynamic(weight_type=UINT8),
    "dynamic-channels": dynamic(per_channel=True, op_types_to_quantize=["MatMul", "LSTM"]),
    "four-bit": Tool("ONNX Runtime, weights only", "quantised", ort_four_bit),
    "basic": optimiser(ort_optimiser, level="ORT_ENABLE_BASIC"),
    "extended": optimiser(ort_optimiser, level="ORT_ENABLE_EXTENDED"),
    "fused": optimiser(ort_transformers, model_type="bert"),
    "ort-float16": Tool("float16 converters", "float16", ort_float16),
    "float16": Tool("float16 converters", "float16", common_float16),
    "onnxsim": Tool("onnxsim", "float32", simplify),
    "edge-int8": tflite("ai-edge-quantizer", "quantised", ai_edge("static_wi8_ai8")),
    "edge-int16": tflite("ai-edge-quantizer", "quantised", ai_edge("static_wi8_ai16")),
    "edge-dynamic": tflite("ai-edge-quantizer", "quantised", ai_edge("dynamic_wi8_afp32")),
    "edge-weights": tflite("ai-edge-quantizer", "quantised", ai_edge("weight_only_wi8_afp32")),
    # These ignore the file that they are given: they are another form of the same weights.
    "lstm-cells": pytorch("lstm_cells"),
    "gru-cells": pytorch("gru_cells"),
    "tf-unrolled": tensorflow("unrolled"),
    "tf-while": tensorflow("loop"),
    "tf-variables-float16": tensorflow("variables_float16", "float16"),
    "tf-variables-dynamic": tensorflow("variables_dynamic", "quantised"),
    "published-minilm": Tool("published", "quantised", published_minilm),
    "mnist_dynamic_uint8": published("mnist_dynamic_uint8", suffix=".onnx"),
    "micro_kws_qdq_int8": published("micro_kws_qdq_int8", suffix=".onnx"),
    "micro_kws_qop_int8": published("micro_kws_qop_int8", suffix=".onnx"),
    "mobilenet_v2_224_torch_int8": published("mobilenet_v2_224_torch_int8"),
    "mnist_lstm_float": published("mnist_lstm_float", "float32"),
    "mnist_lstm_int8": published("mnist_lstm_int8"),
    "resnet8_int8": published("resnet8_int8"),
    "vww_int8": published("vww_int8"),
    "kws_int8": published("kws_int8"),
    "ad_int8": published("ad_int8"),
}
