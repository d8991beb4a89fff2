/* Runs a program by its plan. Kernels' arguments change only with the sizes, so a run only enqueues. */
#include "system.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gpu_launch.h"
#include "threads.h"

struct sb_gpu {
  sb_run run;
  const sb_gpu_device *device;
  sb_gpu_program program; /* a copy that has the next two, so that binding can change it */
  sb_gpu_tensor *tensors;
  uint32_t *region_sizes;
  const sb_gpu_plan *plan;
  const uint8_t *initial_state;
  uint32_t region_count;
  uint8_t **regions;    /* the host's */
  cl_buffer **buffers; /* the device's */
  cl_queue *queue;
  sb_gpu_kernels kernels;
  sb_pool *pool;
  sb_gpu_traffic traffic;
  const int *cancel;
  sb_gpu_times *times;
  sb_gpu_error *error;
};

static int64_t now(const sb_gpu *gpu) { return gpu->times ? sb_nanoseconds() : 0; }

/* Copies block, since the CPU's next kernel may reuse the memory. */
static int copy(void *context, const sb_gpu_tensor *tensor, int to_side) {
  sb_gpu *gpu = context;
  const sb_opencl *cl = &gpu->device->cl;
  cl_buffer *buffer = gpu->buffers[tensor->region];
  const size_t offset = tensor->offset, size = tensor->size;
  uint8_t *host = gpu->regions[tensor->region] + offset;
  const int64_t start = now(gpu);
  const int32_t code =
      to_side == SB_ON_DEVICE
          ? cl->EnqueueWriteBuffer(gpu->queue, buffer, 1, offset, size, host, 0, NULL, NULL)
          : cl->EnqueueReadBuffer(gpu->queue, buffer, 1, offset, size, host, 0, NULL, NULL);
  if (gpu->times) gpu->times->copying += now(gpu) - start;
  return sb_gpu_check(gpu->error, code, "copying a tensor");
}

static int run_on_device(sb_gpu *gpu, uint32_t at) {
  int64_t *time = gpu->times ? &gpu->times->instructions[at] : NULL;
  const int32_t code = sb_gpu_enqueue(&gpu->kernels, &gpu->kernels.launches[at], time);
  return sb_gpu_check(gpu->error, code, "running a kernel");
}

static void run_on_host(sb_gpu *gpu, uint32_t at) {
  const sb_instruction *instruction = &gpu->run.program->instructions[at];
  const int64_t start = now(gpu);
  sb_run pooled = gpu->run;
  pooled.launcher = gpu->pool;
  sb_pool_launch(&pooled, instruction);
  if (gpu->times) gpu->times->instructions[at] += now(gpu) - start;
}

static int launch_kernel(sb_run *run, const sb_instruction *instruction) {
  sb_gpu *gpu = run->launcher;
  const uint32_t at = (uint32_t)(instruction - run->program->instructions);
  const int side = gpu->plan->on_device[at] ? SB_ON_DEVICE : SB_ON_HOST;
  if (gpu->cancel) run->cancel = __atomic_load_n(gpu->cancel, __ATOMIC_RELAXED);
  if (!sb_gpu_before_launch(&gpu->traffic, at, side)) return 1;
  if (side == SB_ON_HOST) {
    run_on_host(gpu, at);
  } else if (!run_on_device(gpu, at)) {
    return 1;
  }
  return !sb_gpu_after_launch(&gpu->traffic, at, side);
}

void sb_gpu_start(sb_gpu *gpu, uint8_t *const *tensors, const int *cancel, sb_gpu_times *times) {
  for (uint32_t region = SB_FIRST_TENSOR; region < gpu->region_count; ++region) {
    gpu->regions[region] = tensors[region - SB_FIRST_TENSOR];
  }
  sb_gpu_host_wrote(&gpu->traffic, SB_FIRST_TENSOR, gpu->program.input_count);
  gpu->run.next_instruction = 0;
  gpu->run.cancel = 0;
  gpu->cancel = cancel;
  gpu->times = times;
}

sb_progress sb_gpu_execute(sb_gpu *gpu, uint32_t max_jumps, sb_gpu_error *error) {
  gpu->error = error;
  const sb_progress progress = sb_execute(&gpu->run, max_jumps);
  const int fine =
      progress == SB_FINISHED ? sb_gpu_fetch_outputs(&gpu->traffic) : progress != SB_LAUNCH_FAILED;
  const int32_t code = gpu->device->cl.Finish(gpu->queue);
  return fine && sb_gpu_check(error, code, "running a kernel") ? progress : SB_LAUNCH_FAILED;
}

const sb_failure *sb_gpu_last_failure(const sb_gpu *gpu) { return &gpu->run.failure; }

void sb_gpu_reset(sb_gpu *gpu) { sb_gpu_set_state(gpu, gpu->initial_state); }

void sb_gpu_set_state(sb_gpu *gpu, const uint8_t *state) {
  const size_t size = gpu->region_sizes[SB_STATE];
  if (size) memcpy(gpu->regions[SB_STATE], state, size);
  sb_gpu_host_wrote(&gpu->traffic, SB_STATE, 1);
}

int sb_gpu_get_state(sb_gpu *gpu, uint8_t *state, sb_gpu_error *error) {
  const size_t size = gpu->region_sizes[SB_STATE];
  gpu->error = error;
  gpu->times = NULL;
  if (!sb_gpu_fetch(&gpu->traffic, SB_STATE, 1)) return 0;
  if (size) memcpy(state, gpu->regions[SB_STATE], size);
  return 1;
}

/* Setting up */

static void *duplicate(const void *table, size_t size) {
  void *made = malloc(size + 1);
  return made ? memcpy(made, table, size) : NULL;
}

static int prepare_host(sb_gpu *gpu, const uint8_t *weights, int threads) {
  sb_gpu_program *program = &gpu->program;
  if (sb_gpu_uses_side(gpu->plan, 0) && !program->has_cpu_kernels) {
    return sb_gpu_fail(gpu->error, SB_GPU_FAILED, "the program was compiled for another device");
  }
  gpu->region_count = SB_FIRST_TENSOR + program->input_count + program->output_count;
  program->tensors = gpu->tensors =
      duplicate(program->tensors, program->tensor_count * sizeof *gpu->tensors);
  program->region_sizes = gpu->region_sizes =
      duplicate(program->region_sizes, gpu->region_count * sizeof *gpu->region_sizes);
  gpu->regions = calloc(gpu->region_count, sizeof *gpu->regions);
  gpu->buffers = calloc(gpu->region_count, sizeof *gpu->buffers);
  gpu->traffic = (sb_gpu_traffic){program, malloc(program->tensor_count + 1), copy, gpu};
  gpu->pool = sb_pool_create(sb_gpu_uses_side(gpu->plan, 0) ? threads : 1, 0);
  /* Pages of the arena that the CPU never touches take no memory. */
  const uint32_t *sizes = program->region_sizes;
  if (!gpu->regions || !gpu->buffers || !gpu->traffic.sides || !gpu->pool ||
      !gpu->tensors || !sizes ||
      !(gpu->regions[SB_ARENA] = sb_aligned_allocate(sizes[SB_ARENA], SB_GPU_ALIGNMENT)) ||
      !(gpu->regions[SB_STATE] = sb_aligned_allocate(sizes[SB_STATE], SB_GPU_ALIGNMENT))) {
    return sb_gpu_check(gpu->error, CL_OUT_OF_HOST_MEMORY, "preparing the CPU's side");
  }
  gpu->regions[SB_WEIGHTS] = (uint8_t *)weights;
  gpu->run.program = program->cpu;
  gpu->run.regions = gpu->regions;
  gpu->run.launch = launch_kernel;
  gpu->run.launcher = gpu;
  memset(gpu->traffic.sides, SB_ON_BOTH, program->tensor_count);
  sb_gpu_reset(gpu);
  return 1;
}

static int32_t allocate_buffer(sb_gpu *gpu, uint32_t region, size_t size) {
  const sb_opencl *cl = &gpu->device->cl;
  const uint64_t access = region == SB_WEIGHTS ? CL_MEM_READ_ONLY : CL_MEM_READ_WRITE;
  int32_t code = 0;
  if (gpu->buffers[region]) cl->ReleaseMemObject(gpu->buffers[region]);
  gpu->buffers[region] = cl->CreateBuffer(gpu->device->context, access, size + !size, NULL, &code);
  return code;
}

static int allocate_buffers(sb_gpu *gpu) {
  const uint32_t *sizes = gpu->region_sizes;
  int32_t code = 0;
  for (uint32_t region = 0; !code && region < gpu->region_count; ++region)
    code = allocate_buffer(gpu, region, sizes[region]);
  const sb_gpu_tensor weights = {SB_WEIGHTS, 0, sizes[SB_WEIGHTS], 0};
  return sb_gpu_check(gpu->error, code, "allocating the device's memory") &&
         (!weights.size || copy(gpu, &weights, SB_ON_DEVICE));
}

static int prepare_device(sb_gpu *gpu) {
  const sb_gpu_device *device = gpu->device;
  int32_t code = 0;
  gpu->queue =
      device->cl.CreateCommandQueue(device->context, device->id, CL_QUEUE_PROFILING_ENABLE, &code);
  if (!sb_gpu_check(gpu->error, code, "creating a queue")) return 0;
  gpu->kernels =
      (sb_gpu_kernels){device, &gpu->program, gpu->plan, gpu->queue, gpu->buffers, NULL, NULL};
  return !sb_gpu_uses_side(gpu->plan, 1) || allocate_buffers(gpu);
}

sb_gpu *sb_gpu_create(const sb_gpu_device *device, const sb_gpu_program *program,
                      const sb_gpu_plan *plan, const uint8_t *weights, const uint8_t *initial_state,
                      int threads, sb_gpu_error *error) {
  sb_gpu *gpu = calloc(1, sizeof *gpu);
  if (!gpu) {
    sb_gpu_check(error, CL_OUT_OF_HOST_MEMORY, "preparing the CPU's side");
    return NULL;
  }
  gpu->device = device;
  gpu->program = *program;
  gpu->plan = plan;
  gpu->initial_state = initial_state;
  gpu->error = error;
  if (prepare_host(gpu, weights, threads) && prepare_device(gpu)) return gpu;
  sb_gpu_destroy(gpu);
  return NULL;
}

int sb_gpu_prepare(sb_gpu *gpu, const char *cache_directory, int milliseconds, int forced,
                   sb_gpu_error *error) {
  return !sb_gpu_uses_side(gpu->plan, 1) ||
         sb_gpu_choose(&gpu->kernels, cache_directory, milliseconds, forced, error);
}

const char *sb_gpu_choice(const sb_gpu *gpu, uint32_t instruction) {
  const sb_gpu_launch *launches = gpu->kernels.launches;
  if (!launches || !launches[instruction].kernel) return NULL;
  return gpu->program.candidates[launches[instruction].candidate].name;
}

/* A region grows by more than it must, since a decoder needs a little more for every token. */
static int reserve(sb_gpu *gpu, uint32_t region, int64_t needed) {
  if (needed <= gpu->region_sizes[region]) return 1;
  if (needed > UINT32_MAX)
    return sb_gpu_fail(gpu->error, SB_GPU_NO_MEMORY, "these sizes need a buffer of over 4 GB");
  const uint32_t size = (uint32_t)(needed + needed / 4 < UINT32_MAX ? needed + needed / 4 : needed);
  int32_t code = 0;
  gpu->region_sizes[region] = 0;
  if (region == SB_ARENA) {
    sb_aligned_free(gpu->regions[region]);
    if (!(gpu->regions[region] = sb_aligned_allocate(size, SB_GPU_ALIGNMENT)))
      code = CL_OUT_OF_HOST_MEMORY;
  }
  if (!code && sb_gpu_uses_side(gpu->plan, 1)) code = allocate_buffer(gpu, region, size);
  if (!code) gpu->region_sizes[region] = size;
  return sb_gpu_check(gpu->error, code, "allocating memory for these sizes");
}

int sb_gpu_bind(sb_gpu *gpu, const sb_program *bound, const int64_t *slots, sb_gpu_error *error) {
  const sb_gpu_program *program = &gpu->program;
  const uint32_t *size_slot = program->size_slots;
  gpu->error = error;
  gpu->run.program = gpu->program.cpu = bound;
  for (uint32_t at = 0; at < program->tensor_count; ++at)
    gpu->tensors[at].size = (uint32_t)slots[*size_slot++];
  for (uint32_t region = 0; region < gpu->region_count; ++region) {
    if (!reserve(gpu, region, slots[*size_slot++])) return 0;
  }
  int32_t code = 0;
  for (uint32_t at = 0; !code && at < bound->instruction_count; ++at) {
    const sb_gpu_operand *operands = program->operands + program->instructions[at].first_operand;
    const sb_buffer_ref *refs = bound->refs + bound->instructions[at].first_ref;
    for (uint32_t n = 0; n < program->instructions[at].operand_count; ++n)
      gpu->tensors[operands[n].tensor].offset = (uint32_t)refs[n].offset;
    sb_gpu_launch *launch = gpu->kernels.launches ? &gpu->kernels.launches[at] : NULL;
    if (launch && launch->kernel) code = sb_gpu_set_arguments(&gpu->kernels, at, launch);
  }
  return sb_gpu_check(error, code, "giving the kernels their sizes");
}

void sb_gpu_destroy(sb_gpu *gpu) {
  if (!gpu) return;
  const sb_opencl *cl = &gpu->device->cl;
  sb_gpu_release_kernels(&gpu->kernels);
  for (uint32_t region = 0; gpu->buffers && region < gpu->region_count; ++region) {
    if (gpu->buffers[region]) cl->ReleaseMemObject(gpu->buffers[region]);
  }
  if (gpu->queue) cl->ReleaseCommandQueue(gpu->queue);
  if (gpu->regions) {
    sb_aligned_free(gpu->regions[SB_ARENA]);
    sb_aligned_free(gpu->regions[SB_STATE]);
  }
  sb_pool_destroy(gpu->pool);
  free(gpu->traffic.sides);
  free(gpu->region_sizes);
  free(gpu->tensors);
  free(gpu->buffers);
  free(gpu->regions);
  free(gpu);
}
