"""The causes that `diff` can name. docs/diagnosing.md shows how to add one."""

from samebits.tools.diagnose.causes import (
    arithmetic,
    arrangement,
    bias,
    clamps,
    gates,
    geometry,
    operators,
    parameters,
    preprocessing,
    quantization,
    weights,
)
from samebits.tools.diagnose.causes.candidate import Cause

_SAME_VALUE = "Give it the same value on both sides."
_SAME_OPERATOR = "Use the same operator on the same tensors."
_SAME_ORDER = "Use one order of channels on both sides."

# If two causes reproduce the values equally well the earlier wins, so specific ones come first.
CAUSES = (
    Cause(
        "gate-order",
        gates.gate_order,
        "Reorder the gates. An LSTM has input, output, forget, cell in ONNX, and input, forget, "
        "cell, output in TFLite, Keras and PyTorch. A GRU has update, reset, candidate in ONNX "
        "and Keras, and reset first in PyTorch.",
    ),
    Cause("parameter", parameters.known_parameter, _SAME_VALUE),
    Cause("parameter", gates.reset_gate, _SAME_VALUE),
    Cause("operator", operators.folded_operator, _SAME_OPERATOR),
    Cause("bias-missing", bias.missing, "Carry the bias over to this layer."),
    Cause(
        "bias-type",
        bias.wrong_type,
        "Store the bias as int32: round(bias / (input scale × weight scale)). "
        "`samebits check MODEL --fix -o OUT` does that.",
    ),
    Cause(
        "bias-after-requantize",
        bias.after_requantize,
        "Add the bias to the int32 accumulator, before the result is scaled and clamped.",
    ),
    Cause(
        "bias-scale",
        bias.wrong_scale,
        "Quantise the bias with input scale × weight scale. Where it declares its true scale, "
        "`samebits check MODEL --fix -o OUT` does that.",
    ),
    Cause("bias-permuted", bias.permuted, "Keep the bias in the order of the output channels."),
    Cause(
        "per-channel",
        quantization.per_channel,
        "Keep one weight scale for each output channel, or quantise the weights again for one.",
    ),
    Cause(
        "zero-point",
        quantization.zero_point,
        "Carry the zero point over, and subtract it once. TFLite's int8 kernels take the weights' "
        "to be 0, so such weights must be quantised again.",
    ),
    Cause(
        "preprocessing",
        preprocessing.preprocessing,
        "Normalise the input in both files or in neither, or give each the input that it expects.",
    ),
    Cause(
        "flatten-order",
        arrangement.flatten_order,
        "Transpose before flattening, or reorder the columns of the weights to match.",
    ),
    Cause("channel-order", arrangement.channel_order, _SAME_ORDER),
    Cause(
        "input-layout",
        arrangement.input_layout,
        "Transpose the tensor into the layout that this layer expects. A reshape does not do that.",
    ),
    Cause("weight-layout", weights.misplaced, "Give each layer its own weights."),
    Cause(
        "weight-layout",
        weights.weight_layout,
        "Transpose the weights. ONNX has OIHW; TFLite has OHWI, and 1HWO for a depthwise layer.",
    ),
    Cause(
        "padding",
        geometry.padding,
        "Pad explicitly before the layer. TFLite's SAME puts the odd row and column last.",
    ),
    Cause("activation", clamps.activation, "Give the layer the same activation on both sides."),
    Cause("axis", geometry.axis, "Renumber the axis for the layout that the tensor has here."),
    Cause(
        "resize-mode",
        geometry.resize_mode,
        "Match the sampling, and align_corners and half_pixel_centers, to the original's mode.",
    ),
    Cause(
        "pair-saturation",
        arithmetic.pair_saturation,
        "Set ONNX Runtime's session option session.x64quantprecision to 1, or quantise the "
        "weights to 7 bits (reduce_range).",
    ),
    Cause(
        "accuracy-level",
        arithmetic.accuracy_level,
        "ONNX Runtime fuses DequantizeLinear and MatMul into MatMulNBits. Set its session option "
        "session.qdq_matmulnbits_accuracy_level to 1, or accept the precision.",
    ),
    Cause(
        "gate-saturation",
        arithmetic.gate_saturation,
        "Validate the model on the device's runtime, or train it with smaller recurrent weights.",
    ),
    Cause("fp16", arithmetic.fp16, "Keep this layer in float32, or accept the precision."),
    Cause("weight-layout", weights.shuffled, "Store the weights in one order.", general=True),
    Cause("parameter", gates.cell_constants, _SAME_VALUE, general=True),
    Cause("parameter", parameters.parameter, _SAME_VALUE, general=True),
    Cause("channel-order", arrangement.rearranged, _SAME_ORDER, general=True),
    Cause("operator", operators.operator, _SAME_OPERATOR, general=True),
)
FIXES = {cause.name: cause.fix for cause in CAUSES}
