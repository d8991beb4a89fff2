"""Faults in ONNX files. Each function edits the second file of the pair that it names."""

import numpy as np

from .editing import fault


def reordered(value, order, axis):
    blocks = np.split(value, len(order), axis)
    return np.concatenate([blocks[index] for index in order], axis)


def reorder_gates(file, node, order):
    file.change(node, 1, lambda weights: reordered(weights, order, 1))
    file.change(node, 2, lambda weights: reordered(weights, order, 1))
    file.change(node, 3, lambda b: reordered(b, [*order, *(len(order) + i for i in order)], 1))


def first_everywhere(values):
    return np.full_like(values, values.flat[0])


def quantiser_after(file, node):
    (quantise,) = file.readers(node.output[0])
    return [quantise, *file.readers(quantise.output[0])]


# Inputs and outputs


@fault("twins.basic")
def output_names_swapped(file):
    file.swap_names("left_digit", "right_digit")


@fault("twins.qoperator")
def input_names_swapped(file):
    file.swap_names("left", "right")


@fault("minilm2.onnxsim")
def mask_and_token_types_swapped(file):
    """The exporter's input names were listed in the tokenizer's order."""
    file.swap_names("attention_mask", "token_type_ids")


@fault("text_direction.onnxsim")
def input_normalised_twice(file):
    file.on_input("x", ("Mul", 2), ("Sub", 1))


@fault("ultraface.extended")
def first_layer_expects_bgr(file):
    file.change(file.find("FusedConv"), 1, lambda weights: weights[:, ::-1])


# Convolutional networks


@fault("twins.onnxsim")
def batch_norm_epsilon_of_keras(file):
    file.set(file.find("BatchNormalization"), epsilon=1e-3)


@fault("twins.basic")
def square_weight_transposed_before_batch_norm(file):
    file.change(file.find("Gemm", 1), 1, np.transpose)


@fault("text_direction.basic")
def hard_sigmoid_slope_of_pytorch(file):
    file.set(file.find("HardSigmoid", 4), alpha=1 / 6)


@fault("twins.float16")
def average_leaves_out_padding(file):
    file.set(file.find("AveragePool", 1), count_include_pad=0)


@fault("denoiser.onnxsim")
def pixel_shuffle_in_default_mode(file):
    file.set(file.find("DepthToSpace"), mode="DCR")


@fault("denoiser.qdq-channels")
def resize_becomes_nearest(file):
    file.set(file.find("Resize"), mode="nearest", coordinate_transformation_mode="asymmetric")


@fault("denoiser.ort-float16")
def reflection_becomes_zeros(file):
    file.set(file.find("Pad"), mode="constant")
    file.layer_ends_at(file.find("Conv"))


@fault("denoiser.onnxsim")
def transposed_convolution_kernel_flipped(file):
    file.change(file.find("ConvTranspose"), 1, lambda weights: weights[..., ::-1, ::-1])


@fault("denoiser.ort-float16")
def prelu_shares_one_slope(file):
    file.change(file.find("PRelu"), 1, first_everywhere)


@fault("micro_kws.extended")
def odd_padding_on_the_wrong_side(file):
    file.set(file.find("FusedConv", 1), pads=[3, 3, 2, 2])


@fault("micro_kws.extended")
def flattened_channels_first(file):
    node = file.find("Transpose")
    file.drop(node)
    stale = [value for value in file.graph.value_info if value.name == node.output[0]]
    for value in stale:
        file.graph.value_info.remove(value)
    file.layer_ends_at(file.find("FusedGemm"))


@fault("mobilenet.extended")
def residual_connection_lost(file):
    node = file.find("Add", 6)
    branch = [len(file.readers(name)) for name in node.input].index(1)
    file.drop(node, branch)
    file.mark(file.producer(node.input[0]))


@fault("mobilenet.extended")
def one_filter_left_as_zeros(file):
    def edit(weights):
        weights[-1] = 0
        return weights

    file.change(file.find("Conv", 9), 1, edit)


@fault("ultraface.onnxsim")
def softmax_on_default_axis(file):
    file.set(file.find("Softmax"), axis=1)


@fault("ultraface.onnxsim")
def box_variance_of_the_centres(file):
    file.change(file.find("Mul", 1), 1, lambda _: 0.1)
    file.layer_ends_at(file.find("Exp"))


@fault("mnist.float16")
def bias_added_twice(file):
    file.change(file.find("Add", 1), 1, lambda bias: 2 * bias)
    file.mark(file.find("Conv", 1))


@fault("silero.onnxsim")
def bias_lost_inside_a_branch(file):
    file.enter(file.find("If"), "then_branch")
    node = file.find("Conv", 2)
    file.rewire(node, *node.input[:2])


# Quantisation


@fault("twins.qoperator")
def leaky_relu_slope_left_at_default(file):
    file.set(file.find("QLinearLeakyRelu", 1), alpha=0.01)


@fault("twins.qdq-uint8")
def features_joined_in_the_other_order(file):
    node = file.find("Concat")
    file.rewire(node, *reversed(node.input))


@fault("ultraface.qoperator-channels")
def first_channel_scale_for_all(file):
    file.change(file.find("QLinearConv", 5), 4, first_everywhere)


@fault("twins.qoperator")
def weights_taken_for_symmetric(file):
    file.change(file.find("QLinearConv", 2), 5, lambda _: 128)


@fault("mnist.dynamic-uint8")
def weight_zero_point_left_out(file):
    node = file.find("ConvInteger", 1)
    file.rewire(node, *node.input[:3])
    file.layer_ends_at(file.find("Relu", 1))


@fault("ultraface.qoperator-channels")
def bias_quantised_with_weight_scale_alone(file):
    node = file.find("QLinearConv", 8)
    input_scale = file.value(node.input[1])
    file.change(node, 8, lambda bias: np.rint(bias * input_scale))


@fault("mobilenet.qdq-channels")
def dequantised_with_another_zero_point(file):
    node = file.find("Conv", 25)
    file.change(quantiser_after(file, node)[1], 2, lambda _: 0)
    file.mark(node)


@fault("resnet18.qdq-uint8", needs_input=True)
def one_range_far_too_narrow(file):
    node = file.find("Add", 3)
    for quantiser in quantiser_after(file, node):
        file.change(quantiser, 1, lambda scale: scale / 12)
    file.mark(node)


@fault("mobilenet.qdq-channels", needs_input=True)
def calibrated_on_raw_pixels(file):
    """The input's range is 0..255, though the model is fed normalised pixels."""
    quantise = file.find("QuantizeLinear")
    (dequantise,) = file.readers(quantise.output[0])
    (convolution,) = file.readers(dequantise.output[0])
    bias, growth = file.producer(convolution.input[2]), 1 / file.value(quantise.input[1])
    for node in (quantise, dequantise):
        file.change(node, 1, lambda _: 1)
        file.change(node, 2, lambda _: -128)
    file.change(bias, 0, lambda values: np.rint(values / growth))
    file.change(bias, 1, lambda scales: scales * growth)
    file.other_names.add("input")


@fault("dinov2.dynamic-channels")
def channel_scales_in_reverse(file):
    product = file.find("MatMulInteger", 4)
    (rescale,) = file.readers(file.readers(product.output[0])[0].output[0])
    file.change(file.producer(rescale.input[1]), 1, lambda scales: scales[::-1])
    file.mark(product, rescale)


@fault("smollm.four-bit")
def nibbles_packed_high_first(file):
    file.change(file.find("MatMulNBits", 3), 1, lambda packed: packed << 4 | packed >> 4)


# Recurrent networks and state


@fault("gru.onnxsim")
def gru_resets_before_the_product(file):
    file.set(file.find("GRU"), linear_before_reset=0)


@fault("gru.float16")
def gru_gates_in_pytorch_order(file):
    reorder_gates(file, file.find("GRU"), [1, 0, 2])


@fault("bilstm.extended")
def second_lstm_gates_in_pytorch_order(file):
    reorder_gates(file, file.find("LSTM", 1), [0, 2, 3, 1])


@fault("bilstm.extended")
def directions_have_each_others_weights(file):
    for operand in (1, 2, 3):
        file.change(file.find("LSTM"), operand, lambda value: value[::-1])


@fault("lstm.dynamic")
def forget_bias_added_again(file):
    def edit(bias):
        bias[:, 40:60] += 1
        return bias

    file.change(file.find("DynamicQuantizeLSTM"), 3, edit)


@fault("gru.onnxsim")
def last_output_but_one(file):
    file.change(file.find("Gather"), 1, lambda _: -2)


@fault("stream_lstm.onnxsim")
def cell_state_traced_as_zeros(file):
    node = file.find("LSTM")
    file.rewire(node, *node.input[:6], file.new_constant(np.zeros((1, 1, 20), np.float32)))
    file.other_names.add("c")


@fault("stream_gru.basic")
def cache_keeps_the_oldest_rows(file):
    node = file.find("Slice")
    file.change(node, 1, lambda _: [0])
    file.change(node, 2, lambda _: [2])
    file.other_names.add("cache")


@fault("stream_lstm.dynamic")
def state_outputs_swapped(file):
    file.swap_names("h_out", "c_out")


# Transformers


@fault("minilm2.onnxsim")
def attention_scaled_by_model_width(file):
    file.change(file.find("Div", 1), 1, lambda _: np.sqrt(384))
    file.mark(file.find("MatMul"))
    file.layer_ends_at(file.find("Softmax"))


@fault("minilm2.extended")
def vocabulary_shifted_by_an_added_token(file):
    node = next(n for n in file.nodes if any("word_embeddings.weight" in i for i in n.input))
    operand = ["word_embeddings.weight" in name for name in node.input].index(True)
    file.change(node, operand, lambda table: np.insert(table, 2000, 0, axis=0)[:-1])


@fault("minilm2.fused")
def fused_attention_loses_its_mask(file):
    node = file.find("Attention", 1)
    file.rewire(node, *node.input[:3])


@fault("minilm2.fused")
def fused_with_the_wrong_head_count(file):
    file.set(file.find("Attention"), num_heads=6)


@fault("dinov2.extended")
def gelu_approximated(file):
    file.set(file.find("Gelu", 1), approximate="tanh")


@fault("dinov2.extended")
def layer_scale_skipped(file):
    file.drop(file.find("Mul", 1))
    file.mark(file.find("Gemm", 5))


@fault("whisper.onnxsim")
def query_scaled_twice(file):
    file.change(file.find("Mul"), 1, np.square)


@fault("whisper.float16")
def positions_start_at_one(file):
    file.change(file.find("Gather"), 1, lambda positions: (positions + 1) % 50)


@fault("smollm.basic")
def rotary_sign_lost(file):
    file.drop(file.find("Neg"))
    file.layer_ends_at(file.find("Add", 1))


@fault("smollm.basic")
def key_heads_tiled_not_repeated(file):
    node = file.find("Unsqueeze")
    file.change(node, 1, lambda _: [1])
    del file.graph.value_info[:]
    file.layer_ends_at(file.find("Reshape", 1))


@fault("smollm.basic")
def position_bias_beside_a_huge_mask(file):
    distance = np.abs(np.arange(12) - np.arange(12)[:, None])
    node = file.find("Where")
    file.rewire(node, node.input[0], file.new_constant(np.float32(-distance / 2)), node.input[2])
    file.layer_ends_at(file.find("Softmax"))


@fault("smollm.ort-float16")
def causal_mask_sees_one_token_ahead(file):
    node = file.find("And")
    operand = [file.is_stored(name) for name in node.input].index(True)
    file.change(node, operand, lambda mask: np.tri(12, k=1).reshape(mask.shape))
    file.layer_ends_at(file.find("Softmax"))


@fault("smollm.basic")
def rms_norm_epsilon_at_default(file):
    file.change(file.find("Add"), 1, lambda _: 1e-6)
    file.layer_ends_at(file.find("Mul", 1))


# Changes that cannot reach an output


@fault("minilm2.onnxsim")
def key_bias_dropped(file):
    """It adds the same amount to every score of a query, which softmax ignores."""
    file.change(file.find("Gemm", 1), 2, np.zeros_like)


@fault("mnist.onnxsim")
def rectified_after_pooling(file):
    relu, pool = file.find("Relu"), file.find("MaxPool")
    relu.op_type, pool.op_type = "MaxPool", "Relu"
    relu.attribute.extend(pool.attribute)
    del pool.attribute[:], file.graph.value_info[:]
    file.mark(relu, pool)
