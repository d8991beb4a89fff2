/* The implementation of the types in samebits.h. The generated models.c defines the constants. */
#ifndef SAMEBITS_MODEL_H
#define SAMEBITS_MODEL_H

#include "config.h"
#include "program.h"
#include "samebits.h"
#include "sha256.h"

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

/* A resource variable: state that keeps its value when the inputs' shapes change. */
typedef struct {
  const char *description; /* its name and type. Null ends a list */
  size_t offset, size;
} sb_resource;

struct samebits_model {
  const char *name;
  int index;
  int input_count, output_count, tensor_count, variant_count;
  const samebits_tensor *tensors; /* the inputs, then the outputs, then those of traces or stages */
  const char *const *dump_names;  /* of the tensors' files */
  const sb_variant *variants;     /* each is preferred to those before it */
  const sb_input_range *self_test_ranges; /* one for each input, or null */
  const uint8_t *weights, *initial_state;
  const sb_resource *resources; /* null if there is no state */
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

/* Takes over the runs of an instance. `tensors` points at the inputs, then the outputs.
 * `attach` may leave `session` null, and the instance then runs as if it had no delegate. */
struct samebits_delegate {
  samebits_status (*attach)(samebits_delegate *self, const samebits_model *model, int threads,
                            void **session);
  samebits_status (*run)(void *session, uint8_t *const *tensors, const int *cancel,
                         sb_failure *failure);
  samebits_status (*reset)(void *session);
  samebits_status (*get_state)(void *session, uint8_t *state);
  void (*set_state)(void *session, const uint8_t *state);
  void (*detach)(samebits_delegate *self, void *session);
  const char *message; /* from `attach`: why it failed, or what the user should know. May be null */
};

/* Whether this library made the delegate, and has yet to destroy it. Nothing is read through the
 * pointer, since another library's delegate has another layout. */
#if SB_GPU
SB_HIDDEN int sb_is_our_delegate(const samebits_delegate *delegate);
#else
#define sb_is_our_delegate(delegate) 0
#endif

/* Lies at the start of its own arena. tools/compile/layout.py leaves room for it. */
struct samebits_instance {
  const samebits_model *model;
  const sb_variant *variant;
  sb_run run;
  void *allocation; /* null if the caller owns the arena */
  samebits_delegate *delegate;
  void *session;
  uint8_t *regions[];
};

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

/* Whether the input was compiled for this shape, whatever those of the others. `why` may be null. */
SB_HIDDEN int sb_takes_shape(const samebits_model *model, int input, samebits_shape shape,
                             samebits_failure *why);

/* For a run that did not end in SB_LAUNCH_FAILED. */
static inline samebits_status sb_status_of(sb_progress progress) {
  if (progress == SB_CHECK_FAILED) return SAMEBITS_INVALID_INPUT;
  return progress == SB_FINISHED ? SAMEBITS_OK : SAMEBITS_CANCELLED;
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
