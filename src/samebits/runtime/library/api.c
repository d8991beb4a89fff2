/* Models and instances. The generated config.h says which parts this library has. */
#include "arithmetic.h"
#include "model.h"

#if __STDC_HOSTED__
#include <stdlib.h>
#endif
#if SB_RANGES
#include "ranges.h"
#endif
#if SB_REPACKS
#include "repack.h"
#endif
#if SB_THREADS
#include "threads.h"
#endif

const char *samebits_status_text(samebits_status status) {
  static const char *const texts[] = {
      "no error",
      "a pointer is null",
      "the model has no tensor with that index",
      "the size is not the tensor's byte_size",
      "an option names a thread count, an instruction set or a delegate that this library lacks",
      "the arena is too small: give it samebits_arena_size() bytes",
      "there is not enough memory",
      "the threads could not be started: ask for one",
      "the run was cancelled",
      "this device gives other bits than were recorded: check the compiler's flags",
      "tracing needs a library compiled with --trace, and no delegate",
      "a file could not be written: check that the directory exists",
      "the delegate found no device: run without it",
      "the delegate's device failed: run without it",
      "an input leads to a value that the model rejects: see samebits_last_failure()",
      "a tensor was overwritten: set every input, then run, then get the outputs",
      "the model does not take that shape: see the failure's rule",
  };
  const int known = status >= 0 && status < (int)(sizeof texts / sizeof *texts);
  return known ? texts[status] : "unknown status";
}

static int same_text(const char *a, const char *b) {
  while (*a && *a == *b) ++a, ++b;
  return *a == *b;
}

int samebits_model_count(void) { return sb_model_count; }

const samebits_model *samebits_model_at(int index) {
  return index >= 0 && index < sb_model_count ? &sb_models[index] : NULL;
}

const samebits_model *samebits_model_named(const char *name) {
  for (int at = 0; name && at < sb_model_count; ++at) {
    if (same_text(sb_models[at].name, name)) return &sb_models[at];
  }
  return NULL;
}

const char *samebits_model_name(const samebits_model *model) { return model ? model->name : NULL; }
int samebits_input_count(const samebits_model *model) { return model ? model->input_count : 0; }
int samebits_output_count(const samebits_model *model) { return model ? model->output_count : 0; }
size_t samebits_arena_size(const samebits_model *model) { return model ? model->arena_size : 0; }

const samebits_tensor *samebits_input(const samebits_model *model, int index) {
  return index >= 0 && index < samebits_input_count(model) ? &model->tensors[index] : NULL;
}

const samebits_tensor *samebits_output(const samebits_model *model, int index) {
  if (index < 0 || index >= samebits_output_count(model)) return NULL;
  return &model->tensors[model->input_count + index];
}

/* The best variant that the processor can run, up to `cap`. Null if none has that name. */
static const sb_variant *choose_variant(const samebits_model *model, const char *cap) {
  const uint32_t features = sb_cpu_features();
  const sb_variant *best = model->variants;
  for (int at = 0; at < model->variant_count; ++at) {
    const sb_variant *variant = &model->variants[at];
    if (!(variant->features & ~features)) best = variant;
    if (cap && same_text(variant->isa, cap)) return best;
  }
  return cap ? NULL : best;
}

static samebits_instance *lay_out(const samebits_model *model, const sb_variant *variant,
                                  void *arena) {
  __builtin_memset(arena, 0, model->arena_size);
  uint8_t *memory = (uint8_t *)arena + (0 - (uintptr_t)arena) % model->alignment;
  samebits_instance *instance = (samebits_instance *)(void *)memory;
  const int regions = SB_FIRST_TENSOR + model->tensor_count;
  for (int at = 0; at < regions; ++at) instance->regions[at] = memory + variant->offsets[at];
  instance->regions[SB_WEIGHTS] = (uint8_t *)(uintptr_t)model->weights; /* kernels only read it */
  instance->model = model;
  instance->variant = variant;
  instance->run.program = variant->program;
  instance->run.regions = instance->regions;
  instance->run.scratch = memory + variant->offsets[regions];
#if SB_RANGES
  if (model->ranges) sb_set_symbols(instance, model->ranges->top);
#endif
#if SB_STAGES
  if (model->stages) sb_start_stages(instance);
#endif
  return instance;
}

static samebits_status start(samebits_instance *instance, const samebits_options *options) {
  const int threads = options->threads ? options->threads : 1;
  if (options->delegate) {
    samebits_status status = SAMEBITS_BAD_OPTION;
    if (SB_GPU && sb_is_our_delegate(options->delegate))
      status = sb_delegate_attach(options->delegate, instance, threads);
    if (status != SAMEBITS_OK) return status;
  }
#if SB_REPACKS
  if (!sb_is_on_gpu(instance))
    sb_repack_once(instance->variant->repacked, instance->variant->repacked_count);
#endif
  if (!sb_is_on_gpu(instance) && threads > 1) {
#if SB_THREADS
    instance->run.launcher = sb_pool_create(threads, instance->variant->scratch_size);
    instance->run.launch = sb_pool_launch;
#endif
    if (!instance->run.launcher) return SAMEBITS_NO_THREADS;
  }
  return samebits_reset(instance);
}

samebits_status samebits_create(const samebits_model *model, const samebits_options *options,
                                samebits_instance **instance) {
  static const samebits_options defaults = {NULL, 0, 0, NULL, NULL};
  if (!instance) return SAMEBITS_NULL_POINTER;
  *instance = NULL;
  if (!model) return SAMEBITS_NULL_POINTER;
  if (!options) options = &defaults;
  const sb_variant *variant = choose_variant(model, options->isa);
  if (!variant || options->threads < 0 || options->threads > SB_MAX_THREADS)
    return SAMEBITS_BAD_OPTION;

  void *arena = options->arena, *allocation = NULL;
  if (!arena) {
    if (options->arena_size) return SAMEBITS_NULL_POINTER;
#if __STDC_HOSTED__
    arena = allocation = malloc(model->arena_size);
    if (!arena) return SAMEBITS_OUT_OF_MEMORY;
#else
    return SAMEBITS_ARENA_TOO_SMALL;
#endif
  } else if (options->arena_size < model->arena_size) {
    return SAMEBITS_ARENA_TOO_SMALL;
  }
  samebits_instance *made = lay_out(model, variant, arena);
  made->allocation = allocation;
  const samebits_status status = start(made, options);
  if (status == SAMEBITS_OK) {
    *instance = made;
  } else {
    samebits_destroy(made);
  }
  return status;
}

void samebits_destroy(samebits_instance *instance) {
  if (!instance) return;
  if (sb_is_on_gpu(instance)) sb_delegate_detach(instance);
#if SB_THREADS
  sb_pool_destroy((sb_pool *)instance->run.launcher);
#endif
#if __STDC_HOSTED__
  free(instance->allocation);
#endif
}

const char *samebits_isa(const samebits_instance *instance) {
  return instance ? instance->variant->isa : NULL;
}

/* Where tensors share memory, `regions` is followed by a byte of flags for each input, and one for
 * all the outputs. An input is not checked once the caller has taken its pointer. */
enum { COPIED_IN = 1, POINTER_TAKEN = 2, OVERWRITTEN = 4 };

static uint8_t *flags_of(const samebits_instance *instance) {
  const int regions = SB_FIRST_TENSOR + instance->model->tensor_count;
  return (uint8_t *)(uintptr_t)(instance->regions + regions);
}

void *samebits_input_data(samebits_instance *instance, int index) {
  const samebits_tensor *tensor = instance ? samebits_input(instance->model, index) : NULL;
  if (SB_OVERLAY && tensor) flags_of(instance)[index] |= POINTER_TAKEN;
  return tensor ? sb_data_of(instance, tensor) : NULL;
}

const void *samebits_output_data(const samebits_instance *instance, int index) {
  const samebits_tensor *tensor = instance ? samebits_output(instance->model, index) : NULL;
  return tensor ? sb_data_of(instance, tensor) : NULL;
}

static samebits_status copy(const samebits_tensor *tensor, void *to, const void *from,
                            size_t size) {
  if (!tensor) return SAMEBITS_BAD_INDEX;
  if (size != tensor->byte_size) return SAMEBITS_WRONG_SIZE;
  if (size && !(to && from)) return SAMEBITS_NULL_POINTER;
  if (size) __builtin_memmove(to, from, size);
  return SAMEBITS_OK;
}

samebits_status samebits_set_input(samebits_instance *instance, int index, const void *data,
                                   size_t size) {
  if (!instance) return SAMEBITS_NULL_POINTER;
  const samebits_tensor *tensor = samebits_input(instance->model, index);
  const samebits_status status =
      copy(sb_current(instance, tensor), tensor ? sb_data_of(instance, tensor) : NULL, data, size);
  if (SB_OVERLAY && status == SAMEBITS_OK && size) {
    uint8_t *flags = flags_of(instance);
    flags[index] = (flags[index] & POINTER_TAKEN) | COPIED_IN;
    flags[instance->model->input_count] = OVERWRITTEN;
  }
  return status;
}

samebits_status samebits_get_output(const samebits_instance *instance, int index, void *data,
                                    size_t size) {
  if (!instance) return SAMEBITS_NULL_POINTER;
  if (SB_OVERLAY && flags_of(instance)[instance->model->input_count]) return SAMEBITS_OVERWRITTEN;
  return copy(sb_current(instance, samebits_output(instance->model, index)), data,
              samebits_output_data(instance, index), size);
}

samebits_status samebits_run(samebits_instance *instance) {
  if (!instance) return SAMEBITS_NULL_POINTER;
  SB_NO_UNROLL /* to save flash */
  for (int at = 0; SB_OVERLAY && at < instance->model->input_count; ++at) {
    if (flags_of(instance)[at] == (COPIED_IN | OVERWRITTEN)) return SAMEBITS_OVERWRITTEN;
  }
  return sb_run_model(instance);
}

samebits_status sb_run_model(samebits_instance *instance) {
  if (SB_OVERLAY) {
    uint8_t *flags = flags_of(instance);
    SB_NO_UNROLL
    for (int left = instance->model->input_count; left; --left) *flags++ |= OVERWRITTEN;
    *flags = 0;
  }
  __atomic_store_n(&instance->run.cancel, 0, __ATOMIC_RELAXED);
#if SB_RANGES
  const sb_ranges *ranges = instance->model->ranges;
  if (ranges && ranges->has_fed_back) return sb_run_fed_back(instance);
#endif
#if SB_STAGES
  if (instance->model->stages) return sb_run_stages(instance);
#endif
  return sb_run_program(instance);
}

samebits_status samebits_last_failure(const samebits_instance *instance,
                                      samebits_failure *failure) {
  if (!instance || !failure) return SAMEBITS_NULL_POINTER;
  const sb_check *check = instance->run.failure.check;
  failure->node = check ? check->node : NULL;
  failure->rule = check ? check->rule : NULL;
  failure->value = check ? instance->run.failure.value : 0;
  return SAMEBITS_OK;
}

samebits_status samebits_cancel(samebits_instance *instance) {
  if (!instance) return SAMEBITS_NULL_POINTER;
  __atomic_store_n(&instance->run.cancel, 1, __ATOMIC_RELAXED);
  return SAMEBITS_OK;
}

samebits_status samebits_reset(samebits_instance *instance) {
  if (!instance) return SAMEBITS_NULL_POINTER;
  const samebits_model *model = instance->model;
  if (model->state_size)
    __builtin_memcpy(instance->regions[SB_STATE], model->initial_state, model->state_size);
  if (model->state_zeros)
    __builtin_memset(instance->regions[SB_STATE] + model->state_size, 0, model->state_zeros);
#if SB_RANGES
  if (model->ranges && model->ranges->has_fed_back) sb_reset_lengths(instance);
#endif
  if (sb_is_on_gpu(instance)) sb_delegate_send_state(instance);
  return SAMEBITS_OK;
}
