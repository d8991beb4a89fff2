/* TensorFlow Lite's options and delegates. What the library does not do still links, and is
 * reported when an interpreter is created. */
#include "tflite.h"

#include "tensorflow/lite/delegates/gpu/delegate.h"
#include "tensorflow/lite/delegates/nnapi/nnapi_delegate_c_api.h"
#include "tensorflow/lite/delegates/xnnpack/xnnpack_delegate.h"

#if SB_GPU
#include "samebits_gpu.h"
#endif

struct TfLiteInterpreterOptions {
  samebits_options ours;
  sb_reporter errors;
  bool can_cancel;
  /* The rest is what the library does not do. */
  bool has_more_delegates, has_own_operators, wants_nnapi, wants_absent_gpu;
  int xnnpack_threads; /* zero without that delegate */
};

/* Delegates that do nothing are known by their addresses. XNNPACK's gives its thread count. */
static TfLiteDelegate nnapi, absent_gpu, xnnpack[SB_THREADS ? SB_MAX_THREADS : 1];

/* Options */

TfLiteInterpreterOptions *TfLiteInterpreterOptionsCreate(void) {
  return calloc(1, sizeof(TfLiteInterpreterOptions));
}

TfLiteInterpreterOptions *TfLiteInterpreterOptionsCopy(const TfLiteInterpreterOptions *options) {
  TfLiteInterpreterOptions *copy = options ? malloc(sizeof *copy) : NULL;
  if (copy) *copy = *options;
  return copy;
}

void TfLiteInterpreterOptionsDelete(TfLiteInterpreterOptions *options) { free(options); }

void TfLiteInterpreterOptionsSetNumThreads(TfLiteInterpreterOptions *options, int32_t threads) {
  if (options) options->ours.threads = sb_usable_threads(threads);
}

void TfLiteInterpreterOptionsAddDelegate(TfLiteInterpreterOptions *options,
                                         TfLiteOpaqueDelegate *delegate) {
  if (!options || !delegate) return;
  const uintptr_t offset = (uintptr_t)delegate - (uintptr_t)xnnpack;
  if (offset < sizeof xnnpack) {
    options->xnnpack_threads = (int)(offset / sizeof *xnnpack) + 1;
  } else if (delegate == &nnapi) {
    options->wants_nnapi = true;
  } else if (delegate == &absent_gpu) {
    options->wants_absent_gpu = true;
  } else if (options->ours.delegate) {
    options->has_more_delegates = true;
  } else {
    options->ours.delegate = (samebits_delegate *)delegate; /* the runner checks whose it is */
  }
}

void TfLiteInterpreterOptionsSetErrorReporter(TfLiteInterpreterOptions *options,
                                              TfLiteReporter *function, void *user_data) {
  if (options) options->errors = (sb_reporter){function, user_data};
}

TfLiteStatus TfLiteInterpreterOptionsEnableCancellation(TfLiteInterpreterOptions *options,
                                                        bool enable) {
  if (options) options->can_cancel = enable;
  return options ? kTfLiteOk : kTfLiteError;
}

void TfLiteInterpreterOptionsSetUseNNAPI(TfLiteInterpreterOptions *options, bool enable) {
  if (options) options->wants_nnapi = enable;
}

void TfLiteInterpreterOptionsAddBuiltinOp(TfLiteInterpreterOptions *options,
                                          TfLiteBuiltinOperator code,
                                          const TfLiteRegistration *kernel, int32_t min_version,
                                          int32_t max_version) {
  (void)code, (void)kernel, (void)min_version, (void)max_version;
  if (options) options->has_own_operators = true;
}

void TfLiteInterpreterOptionsAddCustomOp(TfLiteInterpreterOptions *options, const char *name,
                                         const TfLiteRegistration *kernel, int32_t min_version,
                                         int32_t max_version) {
  (void)name;
  TfLiteInterpreterOptionsAddBuiltinOp(options, 0, kernel, min_version, max_version);
}

bool sb_apply_options(const TfLiteInterpreterOptions *options, TfLiteInterpreter *net) {
  net->options = options->ours;
  net->can_cancel = options->can_cancel;
  if (options->errors.function) net->errors = options->errors;
  const sb_reporter errors = net->errors;
  if (options->has_own_operators) {
    return sb_report(errors,
                     "the model's operators are compiled in, so the app's own kernels would not "
                     "run. Leave out AddCustomOp and AddBuiltinOp.");
  }
  if (options->wants_absent_gpu) {
    return sb_report(errors,
                     "this library has no GPU delegate. Leave the delegate out, or compile the "
                     "model with --gpu.");
  }
  if (options->has_more_delegates)
    sb_report(errors, "only the first delegate is used, since it takes the whole model");
  if (options->wants_nnapi) sb_report(errors, "NNAPI is not used: samebits runs its own kernels");
  if (options->xnnpack_threads)
    sb_report(errors, "XNNPACK is not used: samebits runs its own kernels");
  if (options->xnnpack_threads > options->ours.threads)
    net->options.threads = options->xnnpack_threads;
  return true;
}

/* Delegates */

TfLiteGpuDelegateOptionsV2 TfLiteGpuDelegateOptionsV2Default(void) {
  const TfLiteGpuDelegateOptionsV2 options = {
      .is_precision_loss_allowed = -1,
      .inference_priority1 = TFLITE_GPU_INFERENCE_PRIORITY_MAX_PRECISION,
      .experimental_flags = TFLITE_GPU_EXPERIMENTAL_FLAGS_ENABLE_QUANT,
      .max_delegated_partitions = 1,
  };
  return options;
}

#if SB_GPU
TfLiteDelegate *TfLiteGpuDelegateV2Create(const TfLiteGpuDelegateOptionsV2 *options) {
  const TfLiteGpuDelegateOptionsV2 theirs =
      options ? *options : TfLiteGpuDelegateOptionsV2Default();
  const int caches =
      (theirs.experimental_flags & TFLITE_GPU_EXPERIMENTAL_FLAGS_ENABLE_SERIALIZATION) != 0;
  const samebits_gpu_options ours = {.cache_directory = caches ? theirs.serialization_dir : NULL};
  return (TfLiteDelegate *)samebits_gpu_create(&ours);
}

void TfLiteGpuDelegateV2Delete(TfLiteDelegate *delegate) {
  samebits_gpu_destroy((samebits_delegate *)delegate);
}
#else
TfLiteDelegate *TfLiteGpuDelegateV2Create(const TfLiteGpuDelegateOptionsV2 *options) {
  (void)options;
  return &absent_gpu;
}

void TfLiteGpuDelegateV2Delete(TfLiteDelegate *delegate) { (void)delegate; }
#endif

TfLiteXNNPackDelegateOptions TfLiteXNNPackDelegateOptionsDefault(void) {
  return (TfLiteXNNPackDelegateOptions){.num_threads = 0};
}

TfLiteDelegate *TfLiteXNNPackDelegateCreate(const TfLiteXNNPackDelegateOptions *options) {
  return &xnnpack[sb_usable_threads(options ? options->num_threads : 1) - 1];
}

void TfLiteXNNPackDelegateDelete(TfLiteDelegate *delegate) { (void)delegate; }

TfLiteNnapiDelegateOptions TfLiteNnapiDelegateOptionsDefault(void) {
  return (TfLiteNnapiDelegateOptions){.execution_preference = kUndefined,
                                      .disallow_nnapi_cpu = 1,
                                      .max_number_delegated_partitions = 3};
}

TfLiteDelegate *TfLiteNnapiDelegateCreate(const TfLiteNnapiDelegateOptions *options) {
  (void)options;
  return &nnapi;
}

void TfLiteNnapiDelegateDelete(TfLiteDelegate *delegate) { (void)delegate; }
