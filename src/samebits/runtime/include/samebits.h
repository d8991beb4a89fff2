/* Runs the models that `samebits compile` put into this library. Valid C99 and C++.
 *
 *   samebits_instance *net;
 *   samebits_create(samebits_model_at(0), NULL, &net);
 *   samebits_set_input(net, 0, image, sizeof image);
 *   samebits_run(net);
 *   samebits_get_output(net, 0, scores, sizeof scores);
 *   samebits_destroy(net);
 *
 * Nothing here aborts or prints. Given a null pointer or a bad index, a function returns an error
 * status, null or zero. Models are constant. An instance belongs to one thread at a time, and
 * shares only constants with other instances. */
#ifndef SAMEBITS_H
#define SAMEBITS_H

#include <stddef.h>
#include <stdint.h>

#if defined(_WIN32) && defined(SAMEBITS_BUILDING)
#define SAMEBITS_API __declspec(dllexport)
#elif defined(__GNUC__) && !defined(_WIN32)
#define SAMEBITS_API __attribute__((visibility("default")))
#else
#define SAMEBITS_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* Enumerations travel as int, since embedded compilers disagree about the size of an enum. */
typedef int samebits_status;
enum {
  SAMEBITS_OK,
  SAMEBITS_NULL_POINTER,
  SAMEBITS_BAD_INDEX,
  SAMEBITS_WRONG_SIZE,
  SAMEBITS_BAD_OPTION,
  SAMEBITS_ARENA_TOO_SMALL,
  SAMEBITS_OUT_OF_MEMORY,
  SAMEBITS_NO_THREADS,
  SAMEBITS_CANCELLED,
  SAMEBITS_DIFFERENT_BITS,
  SAMEBITS_NOT_TRACED,
  SAMEBITS_CANNOT_WRITE,
  SAMEBITS_NO_DEVICE,
  SAMEBITS_DEVICE_FAILED,
  SAMEBITS_INVALID_INPUT,
  SAMEBITS_OVERWRITTEN,
  SAMEBITS_BAD_SHAPE
};

/* What went wrong and what to do about it, as a sentence. Never null. */
SAMEBITS_API const char *samebits_status_text(samebits_status status);

/* ---- Models ---- */

typedef int samebits_type;
enum { /* numbered as in TFLite */
       SAMEBITS_FLOAT32 = 1,
       SAMEBITS_INT32 = 2,
       SAMEBITS_UINT8 = 3,
       SAMEBITS_INT64 = 4,
       SAMEBITS_BOOL = 6, /* one byte, 0 or 1 */
       SAMEBITS_INT16 = 7,
       SAMEBITS_INT8 = 9,
       SAMEBITS_FLOAT16 = 10,
       SAMEBITS_FLOAT64 = 11,
       SAMEBITS_UINT64 = 13,
       SAMEBITS_UINT32 = 16,
       SAMEBITS_UINT16 = 17,
       SAMEBITS_BFLOAT16 = 19
};

/* Describes a dense, row-major tensor. If quantised, real = scale * (stored - zero_point). */
typedef struct samebits_tensor {
  const char *name; /* UTF-8, as in the model's file */
  samebits_type type;
  int rank;
  const int *shape;
  size_t element_size, byte_size;
  int scale_count; /* 0 if not quantised, 1 if per tensor, else shape[scale_axis] */
  int scale_axis;
  const float *scales;
  const int *zero_points;
} samebits_tensor;

typedef struct samebits_model samebits_model;

SAMEBITS_API int samebits_model_count(void);
SAMEBITS_API const samebits_model *samebits_model_at(int index);
SAMEBITS_API const samebits_model *samebits_model_named(const char *name);
SAMEBITS_API const char *samebits_model_name(const samebits_model *model);

SAMEBITS_API int samebits_input_count(const samebits_model *model);
SAMEBITS_API int samebits_output_count(const samebits_model *model);

/* If the model was compiled for ranges of sizes, these have the shapes at the top of the ranges.
 * A size that the data decides is the most that it can be. */
SAMEBITS_API const samebits_tensor *samebits_input(const samebits_model *model, int index);
SAMEBITS_API const samebits_tensor *samebits_output(const samebits_model *model, int index);

/* The lowest size of each axis of an input. */
SAMEBITS_API const int *samebits_smallest_shape(const samebits_model *model, int index);

/* The bytes that an instance needs, at any alignment. samebits_models.h has it as a constant. */
SAMEBITS_API size_t samebits_arena_size(const samebits_model *model);

/* ---- Instances ---- */

typedef struct samebits_instance samebits_instance;
typedef struct samebits_delegate samebits_delegate;

/* Zero in a field means its default. No option changes the bits. */
typedef struct samebits_options {
  void *arena; /* holds the whole instance. Null uses malloc, on targets that have a C library */
  size_t arena_size;
  int threads;                 /* up to 256, the caller's included. The default is one */
  const char *isa;             /* uses nothing newer than this, such as "avx2" or "neon" */
  samebits_delegate *delegate; /* one of this library's, which runs the model instead */
} samebits_options;

/* `options` may be null. Given an arena and one thread, this allocates nothing.
 * The first instance of a model may repack its weights for the processor, into static memory that
 * later ones share. Any number of threads may call this at once. */
SAMEBITS_API samebits_status samebits_create(const samebits_model *model,
                                             const samebits_options *options,
                                             samebits_instance **instance);
SAMEBITS_API void samebits_destroy(samebits_instance *instance);

/* The instruction set that was chosen for this processor. */
SAMEBITS_API const char *samebits_isa(const samebits_instance *instance);

/* These copy. `size` must equal the tensor's current byte_size. On Cortex-M, get the outputs before
 * you set an input, and set every input before each run, or the status is SAMEBITS_OVERWRITTEN. */
SAMEBITS_API samebits_status samebits_set_input(samebits_instance *instance, int index,
                                                const void *data, size_t size);
SAMEBITS_API samebits_status samebits_get_output(const samebits_instance *instance, int index,
                                                 void *data, size_t size);

/* These give a tensor's own memory, which never moves. On Cortex-M, inputs and outputs share the
 * arena with everything else: a run overwrites the inputs, and setting one spoils the outputs. */
SAMEBITS_API void *samebits_input_data(samebits_instance *instance, int index);
SAMEBITS_API const void *samebits_output_data(const samebits_instance *instance, int index);

/* Never allocates. If the inputs lead to an index out of range, a division by zero or the like, it
 * returns SAMEBITS_INVALID_INPUT. The outputs then mean nothing, and the state is as it was.
 * If a state from `compile --state` has no room for the run, or the shapes no longer suit its
 * length, it returns SAMEBITS_BAD_SHAPE, and nothing has changed. */
SAMEBITS_API samebits_status samebits_run(samebits_instance *instance);

typedef struct samebits_failure {
  const char *node; /* UTF-8, as in the model's file. Both strings are constants */
  const char *rule; /* such as "an index must be from 0 to 999" */
  int64_t value;    /* the first that broke it */
} samebits_failure;

/* Why the last run returned SAMEBITS_INVALID_INPUT or SAMEBITS_BAD_SHAPE. After any other status
 * the strings are null. */
SAMEBITS_API samebits_status samebits_last_failure(const samebits_instance *instance,
                                                   samebits_failure *failure);

typedef struct samebits_shape {
  int rank;
  const int *sizes;
} samebits_shape;

/* Gives all `count` inputs new shapes, within the ranges that were compiled. An instance starts at
 * the top of them. This never allocates, and keeps the state. Set the inputs after it.
 *
 * After SAMEBITS_BAD_SHAPE nothing has changed, and `why`, unless it is null, has the input's name
 * in `node`, the size at fault and the rule. */
SAMEBITS_API samebits_status samebits_resize(samebits_instance *instance,
                                             const samebits_shape *shapes, int count,
                                             samebits_failure *why);

/* A tensor with the shape and the byte_size that it has now. Resizing changes them in place, and
 * so does a run in which the data decides a size. */
SAMEBITS_API const samebits_tensor *samebits_current_input(const samebits_instance *instance,
                                                           int index);
SAMEBITS_API const samebits_tensor *samebits_current_output(const samebits_instance *instance,
                                                            int index);

/* Stops the run in progress before its next kernel, from any thread. A stateful model must then be
 * reset. */
SAMEBITS_API samebits_status samebits_cancel(samebits_instance *instance);

/* Returns a stateful model to its initial state. */
SAMEBITS_API samebits_status samebits_reset(samebits_instance *instance);

/* Runs the model on generated inputs, and compares the outputs' hash with the one recorded at
 * compile time. It overwrites the inputs and outputs, and resets the state. A model with ranges is
 * run at several sizes, and then has its shapes back. */
SAMEBITS_API samebits_status samebits_self_test(samebits_instance *instance);

/* ---- Tracing, in a library compiled with --trace ---- */

/* `data` is valid until the observer returns. */
typedef void samebits_observer(void *context, const samebits_tensor *tensor, const void *data);

/* Runs the model, and shows each named tensor of its file to `observer` once it is computed. */
SAMEBITS_API samebits_status samebits_run_traced(samebits_instance *instance,
                                                 samebits_observer *observer, void *context);

/* The same, but writes them into an existing directory, for `samebits diff MODEL @dump:DIR`. */
SAMEBITS_API samebits_status samebits_run_and_dump(samebits_instance *instance,
                                                   const char *directory);

#ifdef __cplusplus
}
#endif

#endif
