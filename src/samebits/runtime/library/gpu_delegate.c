/* samebits_gpu.h: the OpenCL host as a delegate. */
#include "system.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "float_mode.h"
#include "gpu.h"
#include "model.h"
#include "repack.h"
#include "samebits_gpu.h"

typedef struct gpu_delegate gpu_delegate;
struct gpu_delegate {
  samebits_delegate base;
  gpu_delegate *next; /* in `living` */
  int users;          /* the app until it destroys the delegate, and each session */
  samebits_status status; /* of opening the device and planning */
  sb_gpu_error error;
  char *cache_directory;
  sb_gpu_device *device;
  sb_gpu_plan *plans[]; /* for each model */
};

enum { ALIGNMENT = 64 };

typedef struct {
  sb_gpu *gpu;
  uint8_t *weights; /* in the device's layouts. Null once the device alone needs them */
} gpu_session;

/* Every delegate that the app holds. The lock is only ever held for a walk along the list. */
static gpu_delegate *living;
static char is_locked;

static void lock(void) {
  while (__atomic_test_and_set(&is_locked, __ATOMIC_ACQUIRE)) sb_thread_yield();
}

static void unlock(void) { __atomic_clear(&is_locked, __ATOMIC_RELEASE); }

/* The link that points at `delegate`, or else the null one at the end. */
static gpu_delegate **link_to(const samebits_delegate *delegate) {
  gpu_delegate **link = &living;
  while (*link && &(*link)->base != delegate) link = &(*link)->next;
  return link;
}

int sb_is_our_delegate(const samebits_delegate *delegate) {
  lock();
  const int is_ours = *link_to(delegate) != NULL;
  unlock();
  return is_ours;
}

static void release(gpu_delegate *self) {
  if (__atomic_sub_fetch(&self->users, 1, __ATOMIC_ACQ_REL)) return;
  for (int at = 0; at < sb_model_count; ++at) sb_gpu_plan_destroy(self->plans[at]);
  sb_gpu_close(self->device);
  free(self->cache_directory);
  free(self);
}

static samebits_status failed(gpu_delegate *self) {
  self->base.message = self->error.message;
  if (self->error.failure == SB_GPU_NO_DEVICE) return SAMEBITS_NO_DEVICE;
  return self->error.failure == SB_GPU_NO_MEMORY ? SAMEBITS_OUT_OF_MEMORY : SAMEBITS_DEVICE_FAILED;
}

/* Leaves a message about whatever an app that asked for the GPU would not expect. */
static void give_notice(gpu_delegate *self, const sb_gpu_plan *plan) {
  const sb_gpu_partition *first_left = NULL;
  unsigned left = 0, total = 0;
  for (uint32_t at = 0; at < plan->partition_count; ++at) {
    const sb_gpu_partition *partition = &plan->partitions[at];
    if (!partition->on_device && !first_left) first_left = partition;
    left += partition->on_device ? 0 : partition->kernel_count;
    total += partition->kernel_count;
  }
  if (first_left) {
    snprintf(self->error.message, sizeof self->error.message,
             "%u of %u kernels run on the CPU and not on %s: %s.", left, total, self->device->name,
             first_left->reason);
  }
  self->base.message = first_left ? self->error.message : NULL;
}

static gpu_session *start_session(gpu_delegate *self, int index, int threads) {
  const sb_gpu_model *model = &sb_gpu_models[index];
  const sb_gpu_plan *plan = self->plans[index];
  gpu_session *session = calloc(1, sizeof *session);
  const size_t size = model->program->region_sizes[SB_WEIGHTS];
  uint8_t *weights = sb_aligned_allocate(size, ALIGNMENT);
  if (session && weights) {
    memset(weights, 0, size);
    for (uint32_t at = 0; at < model->block_count; ++at)
      sb_repack(model->first_block + at, weights);
    session->gpu = sb_gpu_create(self->device, model->program, plan, weights, model->initial_state,
                                 threads, &self->error);
    if (session->gpu && !sb_gpu_prepare(session->gpu, self->cache_directory, SB_GPU_USUAL,
                                        SB_GPU_USUAL, &self->error)) {
      sb_gpu_destroy(session->gpu);
      session->gpu = NULL;
    }
  } else {
    sb_gpu_check(&self->error, CL_OUT_OF_HOST_MEMORY, "packing the weights");
  }
  if (!session || !session->gpu) {
    free(session);
    session = NULL;
  } else if (sb_gpu_uses_side(plan, 0) || model->has_constant_condition) {
    session->weights = weights;
    return session;
  }
  sb_aligned_free(weights);
  return session;
}

static sb_gpu *gpu_of(void *session) { return ((gpu_session *)session)->gpu; }

/* A model with no kernel for the device is declined, and so keeps its tuned CPU kernels. */
static samebits_status attach(samebits_delegate *delegate, const samebits_model *model, int threads,
                              void **session) {
  gpu_delegate *self = (gpu_delegate *)delegate;
  if (self->status != SAMEBITS_OK) return self->status;
  const sb_gpu_plan *plan = self->plans[model->index];
  if (sb_gpu_uses_side(plan, 1)) {
    const sb_float_mode callers = sb_swap_float_mode(SB_IEEE_MODE); /* for the driver's compiler */
    *session = start_session(self, model->index, threads);
    sb_swap_float_mode(callers);
    if (!*session) return failed(self);
    __atomic_add_fetch(&self->users, 1, __ATOMIC_RELAXED);
  }
  give_notice(self, plan);
  return SAMEBITS_OK;
}

static samebits_status run(void *session, uint8_t *const *tensors, const int *cancel,
                           sb_failure *failure) {
  sb_gpu_error error;
  sb_gpu_start(gpu_of(session), tensors, cancel, NULL);
  const sb_progress progress = sb_gpu_execute(gpu_of(session), 0, &error);
  *failure = *sb_gpu_last_failure(gpu_of(session));
  return progress == SB_LAUNCH_FAILED ? SAMEBITS_DEVICE_FAILED : sb_status_of(progress);
}

static samebits_status reset(void *session) {
  sb_gpu_reset(gpu_of(session));
  return SAMEBITS_OK;
}

static samebits_status get_state(void *session, uint8_t *state) {
  sb_gpu_error error;
  return sb_gpu_get_state(gpu_of(session), state, &error) ? SAMEBITS_OK : SAMEBITS_DEVICE_FAILED;
}

static void set_state(void *session, const uint8_t *state) {
  sb_gpu_set_state(gpu_of(session), state);
}

static void detach(samebits_delegate *delegate, void *session) {
  sb_gpu_destroy(gpu_of(session));
  sb_aligned_free(((gpu_session *)session)->weights);
  free(session);
  release((gpu_delegate *)delegate);
}

static int prepare(gpu_delegate *self, const samebits_gpu_options *options) {
  if (options->cache_directory) {
    const size_t size = strlen(options->cache_directory) + 1;
    self->cache_directory = malloc(size);
    if (!self->cache_directory)
      return sb_gpu_check(&self->error, CL_OUT_OF_HOST_MEMORY, "starting");
    memcpy(self->cache_directory, options->cache_directory, size);
  }
  const sb_float_mode callers = sb_swap_float_mode(SB_IEEE_MODE); /* which new threads inherit */
  self->device =
      sb_gpu_open(options->library, options->device, 0, self->cache_directory, &self->error);
  sb_swap_float_mode(callers);
  for (int at = 0; self->device && at < sb_model_count; ++at) {
    self->plans[at] = sb_gpu_plan_create(sb_gpu_models[at].program, self->device->capabilities,
                                         &self->error);
    if (!self->plans[at]) return 0;
  }
  return self->device != NULL;
}

samebits_delegate *samebits_gpu_create(const samebits_gpu_options *options) {
  static const samebits_gpu_options defaults = {NULL, NULL, NULL};
  gpu_delegate *self = calloc(1, sizeof *self + (size_t)sb_model_count * sizeof *self->plans);
  if (!self) return NULL;
  self->base = (samebits_delegate){attach, run, reset, get_state, set_state, detach, NULL};
  self->users = 1;
  self->status = prepare(self, options ? options : &defaults) ? SAMEBITS_OK : failed(self);
  lock();
  self->next = living;
  living = self;
  unlock();
  return &self->base;
}

void samebits_gpu_destroy(samebits_delegate *delegate) {
  lock();
  gpu_delegate **link = link_to(delegate), *self = *link;
  if (self) *link = self->next;
  unlock();
  if (self) release(self);
}

const char *samebits_gpu_message(const samebits_delegate *delegate) {
  return sb_is_our_delegate(delegate) && delegate->message ? delegate->message : "";
}

samebits_status samebits_gpu_explain(const samebits_delegate *delegate, const samebits_model *model,
                                     samebits_gpu_report *report) {
  const gpu_delegate *self = (const gpu_delegate *)delegate;
  if (!self || !model || !report) return SAMEBITS_NULL_POINTER;
  if (!sb_is_our_delegate(delegate)) return SAMEBITS_BAD_OPTION;
  if (self->status != SAMEBITS_OK) return self->status;
  const sb_gpu_plan *plan = self->plans[model->index];
  const int count = (int)plan->partition_count;
  *report = (samebits_gpu_report){self->device->name, count};
  return SAMEBITS_OK;
}

samebits_status samebits_gpu_explain_part(const samebits_delegate *delegate,
                                          const samebits_model *model, int index,
                                          samebits_gpu_part *part) {
  samebits_gpu_report report;
  const samebits_status status =
      part ? samebits_gpu_explain(delegate, model, &report) : SAMEBITS_NULL_POINTER;
  if (status != SAMEBITS_OK) return status;
  if (index < 0 || index >= report.part_count) return SAMEBITS_BAD_INDEX;
  const sb_gpu_plan *plan = ((const gpu_delegate *)delegate)->plans[model->index];
  const sb_gpu_partition *found = &plan->partitions[index];
  const sb_gpu_program *program = sb_gpu_models[model->index].program;
  const sb_gpu_instruction *first = &program->instructions[found->first_instruction];
  *part = (samebits_gpu_part){found->on_device, (int)found->kernel_count, first->layer,
                              first->operators, found->reason, found->bytes_to_device,
                              found->bytes_from_device};
  return SAMEBITS_OK;
}
