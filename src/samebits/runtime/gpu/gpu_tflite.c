/* TensorFlow Lite's GPU delegate, in terms of samebits_gpu.h. */
#include "samebits_gpu.h"
#include "tensorflow/lite/delegates/gpu/delegate.h"

TfLiteGpuDelegateOptionsV2 TfLiteGpuDelegateOptionsV2Default(void) {
  const TfLiteGpuDelegateOptionsV2 options = {
      .is_precision_loss_allowed = -1,
      .inference_priority1 = TFLITE_GPU_INFERENCE_PRIORITY_MAX_PRECISION,
      .experimental_flags = TFLITE_GPU_EXPERIMENTAL_FLAGS_ENABLE_QUANT,
      .max_delegated_partitions = 1,
  };
  return options;
}

TfLiteDelegate *TfLiteGpuDelegateV2Create(const TfLiteGpuDelegateOptionsV2 *options) {
  const TfLiteGpuDelegateOptionsV2 theirs =
      options ? *options : TfLiteGpuDelegateOptionsV2Default();
  const int caches =
      (theirs.experimental_flags & TFLITE_GPU_EXPERIMENTAL_FLAGS_ENABLE_SERIALIZATION) != 0;
  const samebits_gpu_options ours = {
      .cache_directory = caches ? theirs.serialization_dir : NULL,
      .allow_flush =
          theirs.is_precision_loss_allowed != 0 && theirs.is_precision_loss_allowed != -1,
  };
  return (TfLiteDelegate *)samebits_gpu_create(&ours);
}

void TfLiteGpuDelegateV2Delete(TfLiteDelegate *delegate) {
  samebits_gpu_destroy((samebits_delegate *)delegate);
}
