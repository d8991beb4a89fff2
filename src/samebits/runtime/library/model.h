/* The implementation of the types in samebits.h. The generated models.c defines the constants. */
#ifndef SAMEBITS_MODEL_H
#define SAMEBITS_MODEL_H

#include "config.h"
#include "program.h"
#include "samebits.h"
#include "sha256.h"

enum { SB_MAX_THREADS = 256 };

/* A tensor for samebits_run_traced, which is complete once `done_after` instructions have run. */
typedef struct {
  uint32_t done_after, tensor;
} sb_trace;

/* The self-test draws an input from `count` integers, from `low` on. Zero means no restriction. */
typedef struct {
  int32_t low;
  uint32_t count;
} sb_input_range;

typedef struct sb_ranges sb_ranges; /* these three are in ranges.h */
typedef struct sb_stage sb_stage;
typedef struct sb_pieces sb_pieces;

/* A model as one instruction set runs it. */
typedef struct {
  const char *isa;
  uint32_t features; /* what `sb_cpu_features` must report */
  const sb_program *program;
  const size_t *offsets;  /* in the instance's memory: of each region, then of the scratch */
  const sb_trace *traces; /* one for each tensor, in order of execution; null without --trace */
  size_t scratch_size;
#if SB_REPACKS
  const uint32_t *repacked; /* the blocks of weights to make before it runs */
  size_t repacked_count;
#endif
#if SB_RANGES
  const sb_pieces *pieces; /* in place of `program`: one for ranges, or one for each stage */
#endif
} sb_variant;

struct samebits_model {
  const char *name;
  int index;
  int input_count, output_count, tensor_count, variant_count;
  const samebits_tensor *tensors; /* the inputs, then the outputs, then those of traces or stages */
  const char *const *dump_names;  /* of the tensors' files */
  const sb_variant *variants;     /* each is preferred to those before it */
  const sb_input_range *self_test_ranges; /* one for each input, or null */
  const uint8_t *weights, *initial_state;
  size_t state_size, state_zeros; /* the bytes of `initial_state`, and the zeros that follow them */
  size_t alignment, arena_size;
  uint8_t file_hash[SB_HASH_SIZE], self_test_hash[SB_HASH_SIZE];
#if SB_RANGES
  const sb_ranges *ranges; /* null if its shapes are fixed */
#endif
#if SB_STAGES
  const sb_stage *stages; /* null unless its data decides a size */
  int stage_count;
#endif
};

SB_HIDDEN extern const samebits_model sb_models[];
SB_HIDDEN extern const int sb_model_count;

typedef struct sb_gpu_instance sb_gpu_instance;

/* Lies at the start of its own arena. tools/compile/layout.py leaves room for it. */
struct samebits_instance {
  const samebits_model *model;
  const sb_variant *variant;
  sb_run run;
  void *allocation;     /* null if the caller owns the arena */
  sb_gpu_instance *gpu; /* null unless the delegate has taken over the runs */
  uint8_t *regions[];
};

/* The GPU delegate. Without SB_GPU these are not defined, and every call is dead code. */

#define sb_is_on_gpu(instance) (SB_GPU && (instance)->gpu)

/* Whether this library made the delegate, and has yet to destroy it. Nothing is read through the
 * pointer, since another library's delegate has another layout. */
SB_HIDDEN int sb_is_our_delegate(const samebits_delegate *delegate);
/* Why the latest attaching failed, or what the user should know about it, or null. */
SB_HIDDEN const char *sb_delegate_message(const samebits_delegate *delegate);

/* Sets `instance->gpu`, unless the model has no kernel for the device. */
SB_HIDDEN samebits_status sb_delegate_attach(samebits_delegate *delegate,
                                             samebits_instance *instance, int threads);
SB_HIDDEN void sb_delegate_detach(samebits_instance *instance);
SB_HIDDEN samebits_status sb_delegate_run(samebits_instance *instance);

/* The delegate has its own copy of the state. These copy it to the instance's, and back. */
SB_HIDDEN samebits_status sb_delegate_fetch_state(const samebits_instance *instance);
SB_HIDDEN void sb_delegate_send_state(const samebits_instance *instance);

static inline uint8_t *sb_data_of(const samebits_instance *instance,
                                  const samebits_tensor *tensor) {
  return instance->regions[SB_FIRST_TENSOR + (tensor - instance->model->tensors)];
}

/* One of the model's tensors, or null, with the shape that it now has in the instance. */
#if SB_RANGES
SB_HIDDEN const samebits_tensor *sb_current(const samebits_instance *instance,
                                            const samebits_tensor *tensor);
#else
#define sb_current(instance, tensor) (tensor)
#endif

/* Whether the input was compiled for this shape, whatever the others have. `why` may be null. */
SB_HIDDEN int sb_takes_shape(const samebits_model *model, int input, samebits_shape shape,
                             samebits_failure *why);

/* For a run that did not end in SB_LAUNCH_FAILED. */
static inline samebits_status sb_status_of(sb_progress progress) {
  if (progress == SB_CHECK_FAILED) return SAMEBITS_INVALID_INPUT;
  return progress == SB_FINISHED ? SAMEBITS_OK : SAMEBITS_CANCELLED;
}

/* Runs the instance's program, at the sizes that it is bound to. */
static inline samebits_status sb_run_program(samebits_instance *instance) {
  if (sb_is_on_gpu(instance)) return sb_delegate_run(instance);
  return sb_status_of(sb_execute(&instance->run, 0));
}

#if SB_STAGES
#define sb_has_stages(model) ((model)->stages != NULL)
#else
#define sb_has_stages(model) 0
#endif

/* `samebits_run`, for a caller that has just written every input. */
SB_HIDDEN samebits_status sb_run_model(samebits_instance *instance);

SB_HIDDEN uint32_t sb_cpu_features(void);

#endif
