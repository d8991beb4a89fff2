/* Decides where each step runs and what must cross between the sides, and says why. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gpu.h"

/* Traffic */

static int bring(sb_gpu_traffic *traffic, uint32_t tensor, int side) {
  const sb_gpu_tensor *place = &traffic->program->tensors[tensor];
  if (traffic->sides[tensor] & side) return 1;
  if (place->size && !traffic->copy(traffic->context, place, side)) return 0;
  traffic->sides[tensor] = SB_ON_BOTH;
  return 1;
}

void sb_gpu_host_wrote(sb_gpu_traffic *traffic, uint32_t first_space, uint32_t count) {
  for (uint32_t tensor = 0; tensor < traffic->program->tensor_count; ++tensor) {
    const uint32_t space = traffic->program->tensors[tensor].space;
    if (space >= first_space && space < first_space + count) traffic->sides[tensor] = SB_ON_HOST;
  }
}

int sb_gpu_before_step(sb_gpu_traffic *traffic, uint32_t step, int side) {
  const sb_gpu_step *own = &traffic->program->steps[step];
  for (uint32_t at = 0; at < own->operand_count; ++at) {
    const sb_gpu_operand *operand = &traffic->program->operands[own->first_operand + at];
    if (operand->is_read && !bring(traffic, operand->tensor, side)) return 0;
  }
  return 1;
}

int sb_gpu_after_step(sb_gpu_traffic *traffic, uint32_t step, int side) {
  const sb_gpu_step *own = &traffic->program->steps[step];
  for (uint32_t at = 0; at < own->operand_count; ++at) {
    const sb_gpu_operand *operand = &traffic->program->operands[own->first_operand + at];
    if (!operand->is_written) continue;
    traffic->sides[operand->tensor] = (uint8_t)side;
    const int for_a_jump = traffic->program->tensors[operand->tensor].is_condition;
    if (for_a_jump && !bring(traffic, operand->tensor, SB_ON_HOST)) return 0;
  }
  return 1;
}

int sb_gpu_fetch(sb_gpu_traffic *traffic, uint32_t first_space, uint32_t count) {
  for (uint32_t tensor = 0; tensor < traffic->program->tensor_count; ++tensor) {
    const uint32_t space = traffic->program->tensors[tensor].space;
    const int is_wanted = space >= first_space && space < first_space + count;
    if (is_wanted && !bring(traffic, tensor, SB_ON_HOST)) return 0;
  }
  return 1;
}

int sb_gpu_fetch_outputs(sb_gpu_traffic *traffic) {
  const sb_gpu_program *program = traffic->program;
  return sb_gpu_fetch(traffic, SB_FIRST_TENSOR + program->input_count, program->output_count);
}

/* Placement */

/* Steps that merely move data stay with their neighbours, rather than split a part on the CPU. */
static void place_steps(const sb_gpu_program *program, sb_gpu_plan *plan) {
  const uint32_t count = program->cpu->step_count;
  uint32_t start = 0; /* of the latest stretch of steps that the device can run */
  int computes = 0;
  for (uint32_t at = 0; at <= count; ++at) {
    if (at < count && !(program->steps[at].needs & ~plan->capabilities)) {
      plan->on_device[at] = 1;
      computes |= !program->steps[at].only_moves;
      continue;
    }
    if (!computes && at - start < count) memset(plan->on_device + start, 0, at - start);
    start = at + 1;
    computes = 0;
  }
}

static void give_reason(sb_gpu_part *part, uint32_t lacking) {
  static const struct {
    uint32_t capability;
    const char *lack;
  } lacks[] = {
      {SB_FLOATS, "does not follow IEEE 754"},
      {SB_FMA, "has no exact fused multiply-add"},
      {SB_DENORMALS, "flushes denormals to zero"},
      {SB_FLOAT16, "does not convert float16 exactly"},
      {SB_FLOAT64, "has no float64"},
      {SB_INT64, "has no 64-bit integers"},
      {SB_MANY_OPERANDS | SB_ANY_OPERANDS, "cannot take so many operands"},
  };
  size_t length = 0;
  for (size_t at = 0; at < sizeof lacks / sizeof *lacks; ++at) {
    if (!(lacking & lacks[at].capability)) continue;
    length += (size_t)snprintf(part->reason + length, sizeof part->reason - length, "%s %s",
                               length ? ", and" : "the device", lacks[at].lack);
  }
  if (length) return;
  snprintf(part->reason, sizeof part->reason, "%s",
           part->on_device ? "the device gives the exact result" : "it only moves data");
}

static int count_bytes(void *context, const sb_gpu_tensor *tensor, int to_side) {
  sb_gpu_part *part = context;
  *(to_side == SB_ON_DEVICE ? &part->bytes_to_device : &part->bytes_from_device) += tensor->size;
  return 1;
}

/* Rehearses a run to find the parts and their traffic. Each copy counts where it is made. */
static void rehearse(sb_gpu_traffic *traffic, sb_gpu_plan *plan, uint32_t waived) {
  const sb_gpu_program *program = traffic->program;
  sb_gpu_part *part = NULL;
  uint32_t needs = 0;
  plan->part_count = 0;
  sb_gpu_host_wrote(traffic, SB_FIRST_TENSOR, program->input_count);
  for (uint32_t at = 0; at < program->cpu->step_count; ++at) {
    if (!sb_gpu_is_kernel(program, at)) continue;
    if (!part || part->on_device != plan->on_device[at]) {
      traffic->context = part = &plan->parts[plan->part_count++];
      *part = (sb_gpu_part){at, 0, plan->on_device[at], 0, 0, ""};
      needs = 0;
    }
    const int side = part->on_device ? SB_ON_DEVICE : SB_ON_HOST;
    sb_gpu_before_step(traffic, at, side);
    sb_gpu_after_step(traffic, at, side);
    ++part->kernel_count;
    needs |= program->steps[at].needs;
    give_reason(part, needs & ~plan->capabilities);
    if (part->on_device && needs & waived) {
      plan->waives_promise = 1;
      snprintf(part->reason, sizeof part->reason, "%s",
               "allow_flush: the device flushes denormals to zero, so its bits may differ");
    }
  }
  sb_gpu_fetch_outputs(traffic);
}

static uint32_t count_changes(const uint8_t *flags, uint32_t count) {
  uint32_t changes = 0;
  for (uint32_t at = 1; at < count; ++at) changes += flags[at] != flags[at - 1];
  return changes;
}

sb_gpu_plan *sb_gpu_plan_create(const sb_gpu_program *program, uint32_t capabilities,
                                int allow_flush, sb_gpu_error *error) {
  const uint32_t count = program->cpu->step_count;
  const uint32_t waived = allow_flush ? SB_DENORMALS & ~capabilities : 0;
  sb_gpu_traffic traffic = {program, malloc(program->tensor_count + 1), count_bytes, NULL};
  sb_gpu_plan *plan = calloc(1, sizeof *plan);
  if (plan && traffic.sides && (plan->on_device = calloc(count + 1, 1))) {
    plan->capabilities = capabilities | waived;
    place_steps(program, plan);
    plan->parts = calloc(count_changes(plan->on_device, count) + 1, sizeof *plan->parts);
  }
  if (plan && plan->parts) {
    memset(traffic.sides, SB_ON_BOTH, program->tensor_count);
    rehearse(&traffic, plan, waived); /* the first run leaves the state where later ones find it */
    rehearse(&traffic, plan, waived);
  } else {
    sb_gpu_plan_destroy(plan);
    sb_gpu_check(error, CL_OUT_OF_HOST_MEMORY, "planning");
    plan = NULL;
  }
  free(traffic.sides);
  return plan;
}

void sb_gpu_plan_destroy(sb_gpu_plan *plan) {
  if (!plan) return;
  free(plan->parts);
  free(plan->on_device);
  free(plan);
}
