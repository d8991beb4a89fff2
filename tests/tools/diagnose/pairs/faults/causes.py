"""The names that are right for each fault, from the table in docs/diagnosing.md.

`parameter` is right where one attribute or constant has another value. It is wrong for weights that
are only rearranged, lost or misread, which have causes of their own, and for a change of wiring.
`operator` is right where a step is missing, or is another one. `unknown` is never right, so a
fault that no name fits counts as not named.
"""

RIGHT_FOR = {
    "io-order": """output_names_swapped input_names_swapped mask_and_token_types_swapped
        two_of_twelve_outputs_swapped quantised_outputs_swapped""",
    "io-order state": "state_outputs_swapped state_inputs_swapped",
    "state": "cell_state_traced_as_zeros variable_never_updated variable_gets_the_other_state",
    "state parameter": "cache_keeps_the_oldest_rows",
    "preprocessing": "input_normalised_twice input_divided_by_255_again",
    "calibration": "one_range_far_too_narrow calibrated_on_raw_pixels one_outlier_set_the_range",
    "gate-order": """gru_gates_in_pytorch_order second_lstm_gates_in_pytorch_order
        lstm_gates_in_onnx_order spelled_out_gates_in_another_order""",
    "channel-order": """first_layer_expects_bgr quantised_first_layer_expects_bgr
        features_joined_in_the_other_order detection_heads_joined_out_of_order
        class_token_goes_last""",
    "channel-order operator": "subtraction_reversed",
    "channel-order parameter": "pixel_shuffle_in_default_mode",
    "channel-order weight-layout": """directions_have_each_others_weights
        packed_keys_and_values_swapped""",
    "channel-order axis parameter": "key_heads_tiled_not_repeated",
    "weight-layout": """square_weight_transposed_before_batch_norm nibbles_packed_high_first
        transposed_convolution_kernel_flipped weights_left_channels_first
        depthwise_kernel_transposed""",
    "flatten-order": "flattened_channels_first flattened_channels_last",
    "flatten-order input-layout": "heads_merged_without_transposing",
    "padding": "explicit_padding_becomes_same",
    "padding parameter": """average_leaves_out_padding reflection_becomes_zeros
        odd_padding_on_the_wrong_side reflection_repeats_the_edge
        transposed_convolution_cropped_at_one_end""",
    "resize-mode parameter": "resize_becomes_nearest resize_aligns_corners",
    "axis parameter": "softmax_on_default_axis",
    "activation": "fused_relu_lost",
    "activation parameter": """relu_becomes_relu6 cell_state_clipped gelu_approximated
        hard_sigmoid_slope_of_pytorch leaky_relu_slope_left_at_default
        hard_swish_divided_by_five""",
    "activation operator": """second_signature_has_another_activation hard_swish_becomes_relu
        gelu_becomes_relu""",
    "operator": """residual_connection_lost layer_scale_skipped rotary_sign_lost
        average_pool_becomes_maximum fused_attention_loses_its_mask""",
    "bias-missing": "bias_lost_inside_a_branch folded_bias_lost",
    "bias-type": "float_bias_in_an_integer_tensor",
    "bias-scale": "bias_quantised_with_weight_scale_alone",
    "bias-scale parameter": "bias_added_twice",
    "bias-missing parameter": "position_bias_beside_a_huge_mask",
    "per-channel": "first_channel_scale_for_all depthwise_scales_collapsed",
    "per-channel channel-order": "channel_scales_in_reverse",
    "per-channel parameter": "prelu_shares_one_slope",
    "zero-point": """weights_taken_for_symmetric weight_zero_point_left_out
        dequantised_with_another_zero_point""",
    "parameter": """batch_norm_epsilon_of_keras one_filter_left_as_zeros dilation_lost
        box_variance_of_the_centres gru_resets_before_the_product forget_bias_added_again
        last_output_but_one attention_scaled_by_model_width vocabulary_shifted_by_an_added_token
        fused_with_the_wrong_head_count query_scaled_twice positions_start_at_one
        causal_mask_sees_one_token_ahead rms_norm_epsilon_at_default loop_stops_one_row_early
        mask_added_as_zeros_and_ones softmax_given_the_attention_scale_too""",
    # These explain no difference in an output, so nothing may be proved of them.
    "": "key_bias_dropped rectified_after_pooling",
}
CAUSES = {fault: causes for causes, faults in RIGHT_FOR.items() for fault in faults.split()}
