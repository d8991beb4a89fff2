/* Runs models on an OpenCL device, with the bits of the CPU. Valid C99 and C++.
 *
 *   samebits_options options = {0};
 *   options.delegate = samebits_gpu_create(NULL);
 *   if (samebits_create(model, &options, &net) != SAMEBITS_OK) {
 *     puts(samebits_gpu_message(options.delegate));
 *   }
 *
 * What TfLiteGpuDelegateV2Create returns may be cast to a samebits_delegate for these functions.
 * A delegate may serve many instances, which are created one at a time and may then run at once. */
#ifndef SAMEBITS_GPU_H
#define SAMEBITS_GPU_H

#include "samebits.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Zero in a field means its default. The strings are not needed after samebits_gpu_create. */
typedef struct samebits_gpu_options {
  const char *cache_directory; /* for built and tuned kernels. It must exist, and be the app's alone */
  const char *device;          /* part of a device's name. The default is the first GPU */
  const char *library;         /* the path of an OpenCL library. The default is the system's */
} samebits_gpu_options;

/* Opens and probes the device. `options` may be null. The result is null only without memory: a
 * missing device is the status of samebits_gpu_explain, and of samebits_create. */
SAMEBITS_API samebits_delegate *samebits_gpu_create(const samebits_gpu_options *options);

/* Instances that use the delegate keep working. Any pointer but a delegate of ours is ignored. */
SAMEBITS_API void samebits_gpu_destroy(samebits_delegate *delegate);

/* Why the delegate failed, or what it left on the CPU for the latest instance, or else "". */
SAMEBITS_API const char *samebits_gpu_message(const samebits_delegate *delegate);

/* Consecutive kernels that run on one side. The strings last as long as the delegate. */
typedef struct samebits_gpu_part {
  int on_gpu, kernel_count;
  const char *first_layer; /* as the model's file names it */
  const char *first_operators;
  const char *reason;
  uint64_t bytes_to_gpu, bytes_from_gpu; /* copied while it runs, with each loop taken once */
} samebits_gpu_part;

typedef struct samebits_gpu_report {
  const char *device;
  int part_count;
} samebits_gpu_report;

/* What would run where, and why. Neither builds any kernel, and neither needs an instance. For a
 * model with ranges, they describe the program for the largest sizes. */
SAMEBITS_API samebits_status samebits_gpu_explain(const samebits_delegate *delegate,
                                                  const samebits_model *model,
                                                  samebits_gpu_report *report);
SAMEBITS_API samebits_status samebits_gpu_explain_part(const samebits_delegate *delegate,
                                                       const samebits_model *model, int index,
                                                       samebits_gpu_part *part);

#ifdef __cplusplus
}
#endif

#endif
