"""Mistakes that converters make. Each changes a layer, or returns False if it does not fit."""

import numpy as np

from tests.support.tflite_models import const
from tests.tools.diagnose.twins.design import CLAMPS, LINEAR

CONVOLUTIONS = ("conv", "depthwise")
FAULTS = {}


def fault(cause, *kinds):
    def register(spoil):
        FAULTS[spoil.__name__] = cause, kinds, spoil

    return register


def at(layer, place, change):
    layer.faults[place] = change


@fault("bias-missing", *LINEAR)
def bias_left_out(layer, design):
    at(layer, "bias", lambda *_: None)


@fault("bias-missing", *LINEAR, "scale")
def bias_of_zeros(layer, design):
    layer.bias = 0 * layer.bias


@fault("bias-scale", *LINEAR)
def bias_in_other_steps(layer, design):
    wrong = design.pick(
        lambda steps, x, y: steps / np.float32(x) / 16,
        lambda steps, x, y: steps * np.float32(y.scale / x * 3),
        lambda steps, x, y: np.full_like(steps, abs(layer.bias).max() / 127),
        lambda steps, x, y: np.full_like(steps, steps.min()),
        lambda steps, x, y: steps[::-1],
    )
    at(layer, "bias steps", wrong)


@fault("bias-scale", *LINEAR)
def bias_multiplied(layer, design):
    layer.bias = layer.bias * design.pick(-1, 0.25, 2)


@fault("bias-type", *LINEAR)
def bias_of_float_bits(layer, design):
    at(layer, "bias", lambda x, real: x if real is None else const(real.view(np.int32), x.scale))


@fault("bias-permuted", *LINEAR, "scale")
def bias_shuffled(layer, design):
    order = design.pick(design.rng.permutation, np.flip, lambda x: x[[1, 0, *range(2, len(x))]])
    layer.bias = order(layer.bias).copy()


@fault("per-channel", *LINEAR)
def wrong_weight_scales(layer, design):
    wrong = design.pick(
        lambda x: x[:1],
        lambda x: x.max(keepdims=True),
        lambda x: np.full_like(x, x.mean()),
        lambda x: np.roll(x, 1),
    )
    at(layer, "scales", wrong)


@fault("zero-point", *LINEAR)
def unsigned_weights(layer, design):
    at(layer, "weights", lambda w: w ^ np.int8(-128) if w.dtype == np.int8 else w)


@fault("zero-point", *LINEAR, "add", "mul", "sigmoid", "mean")
def operand_without_zero_point(layer, design):
    def relabelled(xs, writer):
        y = writer.reshaped(xs[0], xs[0].shape)
        y.zero_point = 0
        return [y, *xs[1:]]

    at(layer, "operands", relabelled)


@fault("zero-point", *CONVOLUTIONS)
def padded_with_stored_zeros(layer, design):
    def filled(pad):
        x, pairs = pad[1]
        return (
            ("PADV2", [x, pairs, const(np.int8([0]), x.scale, x.zero_point)], {})
            if x.scale
            else pad
        )

    at(layer, "pad", filled)


@fault("padding", *CONVOLUTIONS)
def mirrored_padding(layer, design):
    mode = design.pick("REFLECT", "SYMMETRIC")
    at(layer, "pad", lambda pad: ("MIRROR_PAD", pad[1], {"mode": mode}))


@fault("padding", "max_pool", "average_pool")
def pool_over_zeros(layer, design):
    at(layer, "pad", lambda pad: pad)


@fault("padding", *CONVOLUTIONS, "average_pool")
def padding_on_other_sides(layer, design):
    layer.options["pads"] = [(sum(pair), 0) for pair in layer.options["pads"]]


@fault("weight-layout", *LINEAR)
def weights_not_transposed(layer, design):
    order = design.pick((0, 3, 1, 2), (1, 2, 3, 0), (0, 2, 1, 3), (3, 1, 2, 0))
    at(layer, "weights", lambda w: w.transpose(order if w.ndim == 4 else None).reshape(w.shape))
    return layer.kind != "dense" or len(design.layers[layer.inputs[0]].shape) < 4


@fault("weight-layout", "conv", "transposed")
def flipped_kernel(layer, design):
    layer.weights = layer.weights[:, ::-1, ::-1]


@fault("flatten-order", "dense")
def columns_not_reordered(layer, design):
    if len(shape := design.layers[layer.inputs[0]].shape) == 4:
        images = layer.weights.reshape(-1, *shape[1:]).transpose(0, 3, 1, 2)
        layer.weights = images.reshape(layer.weights.shape)


@fault("activation", *LINEAR, "add", "mul", "max_pool", "scale")
def other_clamp(layer, design):
    layer.clamp = design.pick(*(x for x in (*CLAMPS, "relu_n1_to_1") if x != layer.clamp))


@fault("channel-order", "conv")
def blue_first(layer, design):
    layer.weights = layer.weights[..., ::-1]


@fault("channel-order", "conv", "depthwise", "max_pool")
def reversed_channels(layer, design):
    at(layer, "operands", lambda xs, w: [w.op("REVERSE_V2", [*xs, [3]], w.like(*xs))])


@fault("channel-order", "concat")
def joined_backwards(layer, design):
    layer.inputs = layer.inputs[::-1]


@fault("channel-order", "prelu", "scale")
def factors_reversed(layer, design):
    layer.weights = layer.weights[::-1].copy()


@fault("input-layout", *CONVOLUTIONS, "max_pool")
def reshape_for_transpose(layer, design):
    def misread(xs, writer):
        return [writer.reshaped(writer.transposed(*xs, [0, 3, 1, 2]), xs[0].shape)]

    at(layer, "operands", misread)


@fault("axis", "softmax")
def softmax_along_rows(layer, design):
    layer.options["perm"] = design.pick([0, 1, 3, 2], [0, 3, 2, 1])
    return len(layer.shape) == 4


@fault("resize-mode", "resize")
def other_sampling(layer, design):
    layer.options["mode"] = design.pick("nearest", "half_pixel", "corners", "asymmetric")


@fault("parameter", *LINEAR)
def one_filter_replaced(layer, design):
    layer.weights = layer.weights.copy()
    layer.weights[-1] = design.rng.normal(0, layer.weights.std(), layer.weights.shape[1:])


@fault("parameter", *LINEAR)
def other_bias(layer, design):
    layer.bias = np.float32(design.rng.normal(0, 1, layer.bias.shape))
    return len(layer.bias) > 2


@fault("parameter", "leaky_relu", "softmax")
def other_attribute(layer, design):
    layer.options |= {"alpha": 0.5, "beta": 2.0}


@fault("operator", "max_pool", "average_pool", "add")
def other_operator(layer, design):
    others = {"max_pool": "average_pool", "average_pool": "max_pool", "add": "mul"}
    layer.kind = others[layer.kind]
