/* The OpenCL host: a launcher that runs each kernel of a program on a device if the device gives
 * the exact result, and on the CPU if not. Both sides follow one memory plan, each in its own
 * memory. */
#ifndef SAMEBITS_GPU_HOST_H
#define SAMEBITS_GPU_HOST_H

#include "capabilities.h"
#include "opencl.h"
#include "program.h"

/* Generated: what a program says about itself beyond its `sb_program`. */

typedef struct {
  uint32_t region, offset, size;
  uint8_t is_condition; /* a jump or an assertion reads it, on the CPU */
} sb_gpu_tensor;

typedef struct {
  uint32_t tensor;
  uint8_t is_read, is_written;
} sb_gpu_operand;

/* One way to run a kernel. All of a kernel's take the same arguments and store the same bytes.
 * Its function is named "k" and its number in the table. */
typedef struct {
  const char *name;
  /* If its work groups have a fixed size, it is built alone. If not, all the rest is zero: it is
   * in the program's source, and has an item for each of the instruction's. */
  const char *const *source;
  uint32_t group_size, group_bytes; /* the items and the local memory of a work group */
  uint32_t groups;
  int32_t groups_size; /* unless negative, which of the instruction's sizes replaces `groups` */
} sb_gpu_candidate;

typedef struct {
  uint32_t first_candidate, candidate_count; /* the default is the first that suits the device */
  uint32_t needs;                            /* capabilities */
  uint32_t first_operand, operand_count;
  uint32_t first_size, size_count; /* the instruction's references that are sizes to pass */
  uint8_t only_moves; /* it computes nothing, so it never gets a partition of its own */
  const char *operators, *layer;
} sb_gpu_instruction;

typedef struct {
  const sb_program *cpu;
  const sb_gpu_instruction *instructions;
  const sb_gpu_candidate *candidates;
  const sb_gpu_operand *operands;
  const sb_gpu_tensor *tensors;
  const uint32_t *region_sizes;
  const char *const *source; /* pieces of OpenCL C, and then null */
  uint32_t candidate_count, tensor_count, input_count, output_count;
  uint8_t has_cpu_kernels; /* they are left out where the device is known to need none */
  const uint32_t *size_slots; /* if sizes vary: of the bytes of each tensor, then of each region */
} sb_gpu_program;

/* arithmetic.cl and probe.cl, in the same form. */
extern const char *const sb_gpu_arithmetic_source[], *const sb_gpu_probe_source[];

/* Errors. A function that fails fills one in, and keeps nothing that it allocated. */

typedef enum { SB_GPU_NO_DEVICE = 1, SB_GPU_NO_MEMORY, SB_GPU_FAILED } sb_gpu_failure;

typedef struct {
  int failure;
  char message[1024];
} sb_gpu_error;

/* Both return zero on failure. `code` is what an OpenCL function gave while `doing` something. */
int sb_gpu_fail(sb_gpu_error *error, sb_gpu_failure failure, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
int sb_gpu_check(sb_gpu_error *error, int32_t code, const char *doing);

/* A device. Once open it never changes, so threads may share it. */

typedef struct {
  char name[128], driver[128];
  uint32_t capabilities;
  int is_gpu, is_cpu, is_opencl3;
  uint64_t group_size, group_bytes; /* the most that a work group may have */
  sb_opencl cl;
  cl_device *id;
  cl_context *context;
} sb_gpu_device;

/* Opens the first device whose name contains `name`, GPUs first, and probes it. It is taken to
 * lack the capabilities in `without`. Any of the strings may be null. */
sb_gpu_device *sb_gpu_open(const char *library, const char *name, uint32_t without,
                           const char *cache_directory, sb_gpu_error *error);
void sb_gpu_close(sb_gpu_device *device);

/* Builds `source` after arithmetic.cl, or loads what an earlier build left in the directory. */
cl_program *sb_gpu_build(const sb_gpu_device *device, uint32_t capabilities,
                         const char *const *source, const char *cache_directory,
                         sb_gpu_error *error);

/* Leaves a program's binary for `sb_gpu_build`, if that made it without a directory. */
void sb_gpu_keep_binary(const sb_gpu_device *device, uint32_t capabilities,
                        const char *const *source, cl_program *built, const char *cache_directory);

/* `choices` has a byte for each candidate of the program. Recalling gives zero if it finds none. */
int sb_gpu_recall_choices(const sb_gpu_device *device, const sb_gpu_program *program,
                          uint8_t *choices, const char *cache_directory);
void sb_gpu_keep_choices(const sb_gpu_device *device, const sb_gpu_program *program,
                         const uint8_t *choices, const char *cache_directory);

/* A plan: where each instruction runs. */

typedef struct {
  uint32_t first_instruction, kernel_count;
  int on_device;
  uint64_t bytes_to_device, bytes_from_device; /* in a run that takes each instruction once */
  char reason[256];
} sb_gpu_partition;

typedef struct {
  sb_gpu_partition *partitions;
  uint32_t partition_count;
  uint32_t capabilities; /* the device's */
  uint8_t *on_device;    /* for each instruction */
} sb_gpu_plan;

sb_gpu_plan *sb_gpu_plan_create(const sb_gpu_program *program, uint32_t capabilities,
                                sb_gpu_error *error);
void sb_gpu_plan_destroy(sb_gpu_plan *plan);

static inline int sb_gpu_uses_side(const sb_gpu_plan *plan, int on_device) {
  const uint32_t count = plan->partition_count;
  return count > 1 || (count && plan->partitions[0].on_device == on_device);
}

static inline int sb_gpu_is_kernel(const sb_gpu_program *program, uint32_t instruction) {
  return program->cpu->instructions[instruction].kernel != NULL;
}

/* Which side holds each tensor's latest value. A run and its explanation share these rules. */

enum { SB_ON_HOST = 1, SB_ON_DEVICE = 2, SB_ON_BOTH = 3 };

typedef struct {
  const sb_gpu_program *program;
  uint8_t *sides;                                                       /* for each tensor */
  int (*copy)(void *context, const sb_gpu_tensor *tensor, int to_side); /* zero on failure */
  void *context;
} sb_gpu_traffic;

void sb_gpu_host_wrote(sb_gpu_traffic *traffic, uint32_t first_region, uint32_t count);
int sb_gpu_before_launch(sb_gpu_traffic *traffic, uint32_t instruction, int side);
int sb_gpu_after_launch(sb_gpu_traffic *traffic, uint32_t instruction, int side);
int sb_gpu_fetch(sb_gpu_traffic *traffic, uint32_t first_region, uint32_t count);
int sb_gpu_fetch_outputs(sb_gpu_traffic *traffic);

/* A program on a device, with its own memory and state. One thread may use it at a time. */

typedef struct sb_gpu sb_gpu;

enum { SB_GPU_ALIGNMENT = 64 }; /* of the host's memory regions */

/* Nanoseconds. Each kernel is waited for, so the run as a whole is slower than an untimed one. */
typedef struct {
  int64_t *instructions; /* each kernel's own time, by the clock of the side that runs it */
  int64_t copying;
} sb_gpu_times;

/* Everything passed must outlive the result, except `weights` if the host reads none of them.
 * `threads` is for the instructions on the CPU. */
sb_gpu *sb_gpu_create(const sb_gpu_device *device, const sb_gpu_program *program,
                      const sb_gpu_plan *plan, const uint8_t *weights, const uint8_t *initial_state,
                      int threads, sb_gpu_error *error);
void sb_gpu_destroy(sb_gpu *gpu);
void sb_gpu_reset(sb_gpu *gpu);

/* If the program's sizes vary, this must succeed before a run. `bound` and `slots` are what
 * `sb_bind` made of its `cpu`. It keeps `bound`, and gives zero on failure. */
int sb_gpu_bind(sb_gpu *gpu, const sb_program *bound, const int64_t *slots, sb_gpu_error *error);

/* Builds the kernels, once, before the first run and after any first binding. Zero is failure.
 *
 * It takes the choices of candidates that the directory has. If that has none, it times candidates
 * for about `milliseconds`, and leaves its choices there. Without a directory it takes the
 * defaults. A `forced` candidate, modulo each kernel's count of them, overrides all this. */
int sb_gpu_prepare(sb_gpu *gpu, const char *cache_directory, int milliseconds, int forced,
                   sb_gpu_error *error);
enum { SB_GPU_USUAL = -1 }; /* for either number */

/* The name of the candidate that an instruction runs, or null if it is not on the device. */
const char *sb_gpu_choice(const sb_gpu *gpu, uint32_t instruction);

/* These copy the state, which is laid out as on the CPU. Getting it gives zero on failure. */
void sb_gpu_set_state(sb_gpu *gpu, const uint8_t *state);
int sb_gpu_get_state(sb_gpu *gpu, uint8_t *state, sb_gpu_error *error);

/* Begins a run. `tensors` is the inputs and then the outputs. Any thread may set `*cancel`, and
 * `times` is added to. Either of those may be null. */
void sb_gpu_start(sb_gpu *gpu, uint8_t *const *tensors, const int *cancel, sb_gpu_times *times);

/* Continues the run, as `sb_execute` does. */
sb_progress sb_gpu_execute(sb_gpu *gpu, uint32_t max_jumps, sb_gpu_error *error);

/* Which check ended the last run, if one did. */
const sb_failure *sb_gpu_last_failure(const sb_gpu *gpu);

#endif
