/* samebits_gpu.h: the OpenCL host as a delegate. */
#include "system.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "float_mode.h"
#include "gpu_delegate.h"
#include "ranges.h"
#include "repack.h"
#include "samebits_gpu.h"

struct samebits_delegate {
  samebits_delegate *next; /* in `living` */
  int users;               /* the app until it destroys the delegate, and each instance */
  samebits_status status;  /* of opening the device and planning */
  const char *message;     /* null, or that of `error` */
  sb_gpu_error error;
  char *cache_directory;
  sb_gpu_device *device;
  sb_gpu_plan *plans[]; /* for each of `sb_gpu_pieces` */
};

/* One of `sb_gpu_pieces` on the device, with its own memory and its own copy of the state. */
typedef struct {
  const sb_gpu_piece *piece;
  sb_gpu *gpu;
  uint8_t *weights;  /* in the device's layouts. Null once the device alone needs them */
  int64_t *slots;    /* these two are for `sb_bind` */
  sb_program *bound;
} loaded_piece;

struct sb_gpu_instance {
  samebits_delegate *delegate;
  loaded_piece *current;           /* which has the latest state */
  int64_t symbols[SB_MAX_SYMBOLS]; /* that it is bound to, if `is_bound` */
  int is_bound, count;
  loaded_piece pieces[];
};

/* Every delegate that the app holds. The lock is only ever held for a walk along the list. */
static samebits_delegate *living;
static char is_locked;

static void lock(void) {
  while (__atomic_test_and_set(&is_locked, __ATOMIC_ACQUIRE)) sb_thread_yield();
}

static void unlock(void) { __atomic_clear(&is_locked, __ATOMIC_RELEASE); }

/* The link that points at `delegate`, or else the null one at the end. */
static samebits_delegate **link_to(const samebits_delegate *delegate) {
  samebits_delegate **link = &living;
  while (*link && *link != delegate) link = &(*link)->next;
  return link;
}

int sb_is_our_delegate(const samebits_delegate *delegate) {
  lock();
  const int is_ours = *link_to(delegate) != NULL;
  unlock();
  return is_ours;
}

static int piece_count(void) { return sb_gpu_first_pieces[sb_model_count]; }

static void release(samebits_delegate *self) {
  if (__atomic_sub_fetch(&self->users, 1, __ATOMIC_ACQ_REL)) return;
  for (int at = 0; at < piece_count(); ++at) sb_gpu_plan_destroy(self->plans[at]);
  sb_gpu_close(self->device);
  free(self->cache_directory);
  free(self);
}

static samebits_status status_of(const sb_gpu_error *error) {
  if (error->failure == SB_GPU_NO_DEVICE) return SAMEBITS_NO_DEVICE;
  return error->failure == SB_GPU_NO_MEMORY ? SAMEBITS_OUT_OF_MEMORY : SAMEBITS_DEVICE_FAILED;
}

static samebits_status failed(samebits_delegate *self) {
  self->message = self->error.message;
  return status_of(&self->error);
}

const char *sb_delegate_message(const samebits_delegate *delegate) { return delegate->message; }

/* Leaves a message about whatever an app that asked for the GPU would not expect. */
static void give_notice(samebits_delegate *self, const sb_gpu_plan *plan) {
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
  self->message = first_left ? self->error.message : NULL;
}

/* Instances */

static int out_of_memory(samebits_delegate *self, const char *doing) {
  return sb_gpu_check(&self->error, CL_OUT_OF_HOST_MEMORY, doing);
}

#if SB_RANGES
static int takes_symbols(loaded_piece *own, const int64_t *symbols) {
  const sb_sized_program *sized = own->piece->sized;
  return sb_bind(sized, symbols, own->slots, own->bound) == sized->row_count;
}

static int bind_first(samebits_delegate *self, loaded_piece *own) {
  const sb_sized_program *sized = own->piece->sized;
  own->slots = calloc(sized->row_count, sizeof *own->slots);
  own->bound = malloc(sb_bound_size(sized));
  if (!own->slots || !own->bound) return out_of_memory(self, "binding the sizes");
  takes_symbols(own, own->piece->symbols);
  return sb_gpu_bind(own->gpu, own->bound, own->slots, &self->error);
}

/* Follows the instance to its sizes. It has accepted them, so some piece takes them. */
static samebits_status follow_sizes(samebits_instance *instance) {
  sb_gpu_instance *self = instance->gpu;
  int64_t symbols[SB_MAX_SYMBOLS] = {0};
  sb_get_symbols(instance, symbols);
  if (self->is_bound && memcmp(symbols, self->symbols, sizeof symbols) == 0) return SAMEBITS_OK;
  memcpy(self->symbols, symbols, sizeof symbols);
  self->is_bound = 0;
  loaded_piece *own = self->pieces;
  while (!takes_symbols(own, symbols)) {
    if (++own == self->pieces + self->count) return SAMEBITS_DEVICE_FAILED;
  }
  if (own != self->current) {
    const samebits_status status = sb_delegate_fetch_state(instance);
    if (status != SAMEBITS_OK) return status;
    self->current = own;
    sb_delegate_send_state(instance);
  }
  sb_gpu_error error;
  self->is_bound = sb_gpu_bind(own->gpu, own->bound, own->slots, &error);
  return self->is_bound ? SAMEBITS_OK : status_of(&error);
}
#endif

static int load(samebits_delegate *self, int number, const samebits_instance *instance, int threads,
                loaded_piece *into) {
  const sb_gpu_piece *piece = into->piece = &sb_gpu_pieces[number];
  const sb_gpu_plan *plan = self->plans[number];
  const size_t size = piece->program->region_sizes[SB_WEIGHTS];
  if (!(into->weights = sb_aligned_allocate(size, SB_GPU_ALIGNMENT)))
    return out_of_memory(self, "packing the weights");
  memset(into->weights, 0, size);
  for (uint32_t at = 0; at < piece->block_count; ++at)
    sb_repack(piece->first_block + at, into->weights);
  into->gpu = sb_gpu_create(self->device, piece->program, plan, into->weights,
                            instance->regions[SB_STATE], threads, &self->error);
  if (!into->gpu) return 0;
  if (!sb_gpu_uses_side(plan, 0) && !piece->has_constant_condition) {
    sb_aligned_free(into->weights);
    into->weights = NULL;
  }
#if SB_RANGES
  if (piece->sized && !bind_first(self, into)) return 0;
#endif
  const int milliseconds = piece->is_untuned ? 0 : SB_GPU_USUAL;
  return sb_gpu_prepare(into->gpu, self->cache_directory, milliseconds, SB_GPU_USUAL, &self->error);
}

/* A model with no kernel for the device is declined, and so keeps its tuned CPU kernels. */
samebits_status sb_delegate_attach(samebits_delegate *self, samebits_instance *instance,
                                   int threads) {
  if (self->status != SAMEBITS_OK) return self->status;
  const int first = sb_gpu_first_pieces[instance->model->index];
  const int count = sb_gpu_first_pieces[instance->model->index + 1] - first;
  if (sb_gpu_uses_side(self->plans[first], 1)) {
    sb_gpu_instance *made = calloc(1, sizeof *made + (size_t)count * sizeof *made->pieces);
    int is_loaded = made || out_of_memory(self, "starting");
    if (made) { /* from here on, destroying the instance detaches it */
      __atomic_add_fetch(&self->users, 1, __ATOMIC_RELAXED);
      made->delegate = self;
      made->current = made->pieces;
      made->count = count;
      instance->gpu = made;
    }
    const sb_float_mode callers = sb_swap_float_mode(SB_IEEE_MODE); /* for the driver's compiler */
    for (int at = 0; is_loaded && at < count; ++at)
      is_loaded = load(self, first + at, instance, threads, &made->pieces[at]);
    sb_swap_float_mode(callers);
    if (!is_loaded) return failed(self);
  }
  give_notice(self, self->plans[first]);
  return SAMEBITS_OK;
}

void sb_delegate_detach(samebits_instance *instance) {
  sb_gpu_instance *self = instance->gpu;
  for (loaded_piece *own = self->pieces; own < self->pieces + self->count; ++own) {
    sb_gpu_destroy(own->gpu);
    sb_aligned_free(own->weights);
    free(own->slots);
    free(own->bound);
  }
  release(self->delegate);
  free(self);
}

samebits_status sb_delegate_run(samebits_instance *instance) {
  instance->run.failure.check = NULL;
#if SB_RANGES
  const samebits_status status = instance->model->ranges ? follow_sizes(instance) : SAMEBITS_OK;
  if (status != SAMEBITS_OK) return status;
#endif
  sb_gpu *gpu = instance->gpu->current->gpu;
  sb_gpu_error error;
  sb_gpu_start(gpu, instance->regions + SB_FIRST_TENSOR, &instance->run.cancel, NULL);
  const sb_progress progress = sb_gpu_execute(gpu, 0, &error);
  instance->run.failure = *sb_gpu_last_failure(gpu);
  return progress == SB_LAUNCH_FAILED ? SAMEBITS_DEVICE_FAILED : sb_status_of(progress);
}

samebits_status sb_delegate_fetch_state(const samebits_instance *instance) {
  sb_gpu_error error;
  sb_gpu *gpu = instance->gpu->current->gpu;
  return sb_gpu_get_state(gpu, instance->regions[SB_STATE], &error) ? SAMEBITS_OK
                                                                    : SAMEBITS_DEVICE_FAILED;
}

void sb_delegate_send_state(const samebits_instance *instance) {
  sb_gpu_set_state(instance->gpu->current->gpu, instance->regions[SB_STATE]);
}

/* The public functions */

static int prepare(samebits_delegate *self, const samebits_gpu_options *options) {
  if (options->cache_directory) {
    const size_t size = strlen(options->cache_directory) + 1;
    self->cache_directory = malloc(size);
    if (!self->cache_directory) return out_of_memory(self, "starting");
    memcpy(self->cache_directory, options->cache_directory, size);
  }
  const sb_float_mode callers = sb_swap_float_mode(SB_IEEE_MODE); /* which new threads inherit */
  self->device =
      sb_gpu_open(options->library, options->device, 0, self->cache_directory, &self->error);
  sb_swap_float_mode(callers);
  for (int at = 0; self->device && at < piece_count(); ++at) {
    self->plans[at] = sb_gpu_plan_create(sb_gpu_pieces[at].program, self->device->capabilities,
                                         &self->error);
    if (!self->plans[at]) return 0;
  }
  return self->device != NULL;
}

samebits_delegate *samebits_gpu_create(const samebits_gpu_options *options) {
  static const samebits_gpu_options defaults = {NULL, NULL, NULL};
  samebits_delegate *self = calloc(1, sizeof *self + (size_t)piece_count() * sizeof *self->plans);
  if (!self) return NULL;
  self->users = 1;
  self->status = prepare(self, options ? options : &defaults) ? SAMEBITS_OK : failed(self);
  lock();
  self->next = living;
  living = self;
  unlock();
  return self;
}

void samebits_gpu_destroy(samebits_delegate *delegate) {
  lock();
  samebits_delegate **link = link_to(delegate), *self = *link;
  if (self) *link = self->next;
  unlock();
  if (self) release(self);
}

const char *samebits_gpu_message(const samebits_delegate *delegate) {
  return sb_is_our_delegate(delegate) && delegate->message ? delegate->message : "";
}

samebits_status samebits_gpu_explain(const samebits_delegate *delegate, const samebits_model *model,
                                     samebits_gpu_report *report) {
  if (!delegate || !model || !report) return SAMEBITS_NULL_POINTER;
  if (!sb_is_our_delegate(delegate)) return SAMEBITS_BAD_OPTION;
  if (delegate->status != SAMEBITS_OK) return delegate->status;
  const sb_gpu_plan *plan = delegate->plans[sb_gpu_first_pieces[model->index]];
  *report = (samebits_gpu_report){delegate->device->name, (int)plan->partition_count};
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
  const int number = sb_gpu_first_pieces[model->index];
  const sb_gpu_partition *found = &delegate->plans[number]->partitions[index];
  const sb_gpu_program *program = sb_gpu_pieces[number].program;
  const sb_gpu_instruction *first = &program->instructions[found->first_instruction];
  *part = (samebits_gpu_part){found->on_device, (int)found->kernel_count, first->layer,
                              first->operators, found->reason, found->bytes_to_device,
                              found->bytes_from_device};
  return SAMEBITS_OK;
}
