"""Faults in TFLite files. Each function edits the second file of the pair that it names."""

import numpy as np
from ai_edge_litert.schema_py_generated import ActivationFunctionType, MirrorPadMode, Padding

from .editing import fault
from .in_onnx import first_everywhere, reordered


def about_variable(file, assignment):
    """The place of a fault in a variable: its name, what is stored, and what first reads it."""
    handle = file.producer(assignment.inputs[0])
    file.other_names.add(handle.builtinOptions.sharedName.decode())
    (read,) = (node for node in file.readers(handle.outputs[0]) if file.outputs(node))
    file.other_names |= file.tensor_names(assignment.inputs[1])
    file.mark(handle, read, *file.readers(read.outputs[0]))


# Inputs and outputs


@fault("yunet.onnx2tf")
def two_of_twelve_outputs_swapped(file):
    file.swap_names("cls_16", "obj_16")


@fault("twins.onnx2tf-tf-int8")
def quantised_outputs_swapped(file):
    file.swap_names("left_digit", "right_digit")


@fault("stream_lstm.onnx2tf")
def state_inputs_swapped(file):
    file.swap_names("h", "c")


@fault("mobilenet.onnx2tf.edge-dynamic")
def input_divided_by_255_again(file):
    file.scale_input(1 / 255)


@fault("wake_words.vww_int8")
def quantised_first_layer_expects_bgr(file):
    file.change(file.find("CONV_2D"), 1, lambda weights: weights[..., ::-1])


@fault("signatures.edge-weights")
def second_signature_has_another_activation(file):
    file.enter(1)
    file.replace(file.find("TANH"), "LOGISTIC")


# Convolutional networks


@fault("mnist.onnx2tf-int8")
def flattened_channels_last(file):
    file.drop(file.find("TRANSPOSE"))
    file.layer_ends_at(file.find("FULLY_CONNECTED"))


@fault("yunet.onnx2tf")
def fused_relu_lost(file):
    file.set(file.find("DEPTHWISE_CONV_2D", 9), fusedActivationFunction=ActivationFunctionType.NONE)


@fault("resnet8.edge-dynamic")
def relu_becomes_relu6(file):
    file.set(file.find("ADD", 2), fusedActivationFunction=ActivationFunctionType.RELU6)


@fault("mobilenet.onnx2tf-float16")
def explicit_padding_becomes_same(file):
    file.drop(file.find("PAD", 2))
    file.set(file.edited[0], padding=Padding.SAME)


@fault("twins.onnx2tf")
def dilation_lost(file):
    file.set(file.find("CONV_2D", 3), dilationWFactor=1, dilationHFactor=1)


@fault("twins.onnx2tf-tf-int8")
def hard_swish_becomes_relu(file):
    file.replace(file.find("HARD_SWISH"), "RELU")


@fault("text_direction.onnx2tf")
def hard_swish_divided_by_five(file):
    sixths = [
        node
        for node in file.nodes
        if file.operator(node) == "MUL" and file.is_stored(node.inputs[1])
    ]
    file.change(sixths[7], 1, lambda value: np.full_like(value, 0.2))


@fault("denoiser.onnx2tf")
def resize_aligns_corners(file):
    file.set(file.find("RESIZE_BILINEAR"), halfPixelCenters=False, alignCorners=True)


@fault("denoiser.onnx2tf.edge-dynamic")
def reflection_repeats_the_edge(file):
    file.set(file.find("MIRROR_PAD"), mode=MirrorPadMode.SYMMETRIC)
    file.layer_ends_at(file.find("CONV_2D"))


@fault("denoiser.onnx2tf-tf")
def transposed_convolution_cropped_at_one_end(file):
    node = file.find("STRIDED_SLICE")
    file.change(node, 1, np.zeros_like)
    file.change(node, 2, lambda _: [0, 8, 12, 0])
    file.mark(file.find("TRANSPOSE_CONV"))


@fault("ultraface.onnx2tf")
def subtraction_reversed(file):
    node = file.find("SUB")
    file.rewire(node, *node.inputs[::-1])


@fault("ultraface.onnx2tf")
def detection_heads_joined_out_of_order(file):
    node = file.find("CONCATENATION", 1)
    file.rewire(node, *node.inputs[[0, 1, 3, 2]])


@fault("resnet8.edge-dynamic")
def weights_left_channels_first(file):
    file.change(file.find("CONV_2D", 4), 1, lambda w: w.transpose(0, 3, 1, 2).reshape(w.shape))


@fault("wake_words.edge-weights")
def average_pool_becomes_maximum(file):
    node = file.find("AVERAGE_POOL_2D")
    options = vars(node.builtinOptions)
    file.replace(node, "MAX_POOL_2D", "Pool2DOptions")
    file.set(node, **options)


# Quantisation


@fault("keywords.kws_int8")
def depthwise_kernel_transposed(file):
    file.change(file.find("DEPTHWISE_CONV_2D", 2), 1, lambda weights: weights.swapaxes(1, 2))


@fault("keywords.kws_int8")
def folded_bias_lost(file):
    file.change(file.find("CONV_2D", 3), 2, np.zeros_like)


@fault("wake_words.vww_int8")
def depthwise_scales_collapsed(file):
    node = file.find("DEPTHWISE_CONV_2D", 3)
    for position in (1, 2):
        quantisation = file.operand(node, position).quantization
        quantisation.scale = first_everywhere(quantisation.scale)
    file.mark(node)


@fault("mnist.onnx2tf-int8")
def float_bias_in_an_integer_tensor(file):
    node = file.find("CONV_2D")
    scales = file.operand(node, 2).quantization.scale
    file.change(node, 2, lambda bias: np.float32(bias * scales).view(np.int32))


@fault("ultraface.onnx2tf-tf-int8", needs_input=True)
def one_outlier_set_the_range(file):
    node = file.find("CONV_2D", 2)
    result = file.graph.tensors[node.outputs[0]]
    result.quantization.scale = result.quantization.scale * 100
    (reader,) = file.readers(node.outputs[0])
    file.change(reader, 2, lambda bias: np.rint(bias / 100))
    bias = file.operand(reader, 2).quantization
    bias.scale = bias.scale * 100
    file.edited = [node]  # the reader was only kept consistent


# Recurrent networks and state


@fault("lstm.onnx2tf")
def lstm_gates_in_onnx_order(file):
    node = file.find("UNIDIRECTIONAL_SEQUENCE_LSTM")
    inputs = node.inputs.copy()
    for first in (1, 5, 12):
        inputs[first : first + 4] = inputs[first + np.array([0, 3, 1, 2])]
    file.rewire(node, *inputs)


@fault("lstm.tf-unrolled")
def spelled_out_gates_in_another_order(file):
    """TensorFlow's first LSTM cell had the order input, cell, forget, output."""
    for shape in [(80, 28), (80, 20), (80,), (1, 80)]:
        for index, tensor in enumerate(file.graph.tensors):
            if file.is_stored(index) and tuple(tensor.shape) == shape:
                tensor.buffer = file.new_buffer(
                    reordered(file.value(tensor), [0, 2, 1, 3], shape.index(80))
                )
                file.mark(*file.readers(index))
    file.layer_ends_at(file.find("CONCATENATION", -1))


@fault("lstm.mnist_lstm_float")
def cell_state_clipped(file):
    file.set(file.find("UNIDIRECTIONAL_SEQUENCE_LSTM"), cellClip=3.0)


@fault("lstm.tf-while")
def loop_stops_one_row_early(file):
    loop = file.find("WHILE")
    file.enter(loop.builtinOptions.condSubgraphIndex)
    file.change(file.find("LESS"), 1, lambda count: count - 1)
    file.other_names.update(file.place())
    file.enter(0)
    file.edited = [loop, file.find("RESHAPE")]


@fault("variables.tf-variables-float16")
def variable_never_updated(file):
    assignment = file.find("ASSIGN_VARIABLE")
    about_variable(file, assignment)
    file.nodes.remove(assignment)


@fault("variables.tf-variables-dynamic")
def variable_gets_the_other_state(file):
    cell, hidden = file.find("ASSIGN_VARIABLE"), file.find("ASSIGN_VARIABLE", 1)
    about_variable(file, hidden)
    file.rewire(hidden, hidden.inputs[0], cell.inputs[1])
    about_variable(file, hidden)


# Transformers


@fault("minilm2.onnx2tf")
def mask_added_as_zeros_and_ones(file):
    file.change(file.find("MUL"), 1, lambda _: [-1])
    file.layer_ends_at(file.find("SOFTMAX"))


@fault("minilm2.onnx2tf")
def heads_merged_without_transposing(file):
    file.drop(file.find("TRANSPOSE", 7))
    file.layer_ends_at(file.readers(file.edited[0].outputs[0])[0])


@fault("dinov2.onnx2tf")
def class_token_goes_last(file):
    node = file.find("CONCATENATION")
    file.rewire(node, *node.inputs[::-1])


@fault("dinov2.onnx2tf")
def packed_keys_and_values_swapped(file):
    node = file.find("BATCH_MATMUL")
    file.change(node, 1, lambda weights: reordered(weights, [0, 2, 1], 1))
    file.mark(file.find("SLICE", 1), file.find("SLICE", 2))


@fault("dinov2.onnx2tf.edge-dynamic")
def softmax_given_the_attention_scale_too(file):
    file.set(file.find("SOFTMAX", 1), beta=0.125)


@fault("whisper.onnx2tf-float16")
def gelu_becomes_relu(file):
    file.replace(file.find("GELU", 2), "RELU")
