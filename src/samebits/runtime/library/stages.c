/* Runs a model whose data decides a size. Each stage is bound to the sizes that earlier ones found.
 * The stages share the arena, and every tensor between them has memory of its own. */
#include "ranges.h"

static samebits_tensor *current(samebits_instance *instance, int index) {
  return SB_AT(samebits_tensor, instance, instance->variant->pieces->tensors_offset) + index;
}

static void set_size(samebits_tensor *tensor, int axis, int size) {
  ((int *)(uintptr_t)tensor->shape)[axis] = size; /* it lies in the instance */
  tensor->byte_size = tensor->element_size;
  for (int at = 0; at < tensor->rank; ++at) tensor->byte_size *= (size_t)tensor->shape[at];
}

void sb_start_stages(samebits_instance *instance) {
  const samebits_model *model = instance->model;
  int *size = SB_AT(int, instance, instance->variant->pieces->shapes_offset);
  for (int at = 0; at < model->tensor_count; ++at) {
    const samebits_tensor *top = &model->tensors[at];
    *current(instance, at) = *top;
    current(instance, at)->shape = size;
    for (int axis = 0; axis < top->rank; ++axis) *size++ = top->shape[axis];
  }
}

/* Keeps the first `count` entries along an axis. */
static void cut(samebits_tensor *tensor, uint8_t *data, int axis, int count) {
  if (count >= tensor->shape[axis]) return;
  size_t rows = 1;
  for (int at = 0; at < axis; ++at) rows *= (size_t)tensor->shape[at];
  const size_t padded = tensor->byte_size;
  set_size(tensor, axis, count);
  for (size_t row = 1; row < rows; ++row) {
    const size_t kept = tensor->byte_size / rows;
    __builtin_memmove(data + row * kept, data + row * (padded / rows), kept);
  }
}

static int64_t find(samebits_instance *instance, sb_size_source source) {
  const samebits_tensor *tensor = current(instance, source.tensor);
  const void *data = instance->regions[SB_FIRST_TENSOR + source.tensor];
  if (!source.is_element) return tensor->shape[source.at];
  if (tensor->type == SAMEBITS_INT32) return ((const int32_t *)data)[source.at];
  return ((const int64_t *)data)[source.at];
}

static samebits_status run_stage(samebits_instance *instance, const sb_stage *stage,
                                 const sb_pieces *own, uint8_t **regions) {
  int64_t symbols[SB_MAX_SYMBOLS] = {0};
  for (int at = 0; at < stage->symbol_count; ++at) symbols[at] = find(instance, stage->symbols[at]);
  const sb_piece *piece = sb_bind_piece(instance, own, symbols);
  if (!piece) {
    instance->run.failure = (sb_failure){&stage->misfit, symbols[0]};
    return SAMEBITS_INVALID_INPUT;
  }
  uint8_t **data = regions + SB_FIRST_TENSOR;
  for (int at = 0; at < stage->tensor_count; ++at)
    data[at] = instance->regions[SB_FIRST_TENSOR + stage->tensors[at]];
  const samebits_status status = sb_run_program(instance);
  if (status != SAMEBITS_OK) return status;

  const int64_t *slots = SB_AT(int64_t, instance, own->slots_offset);
  const uint32_t *slot = piece->output_slots;
  const int32_t *counts = SB_AT(int32_t, data[stage->tensor_count - 1], 0);
  for (int at = stage->input_count; at < stage->tensor_count - 1; ++at, counts += 2) {
    samebits_tensor *tensor = current(instance, stage->tensors[at]);
    for (int axis = 0; axis < tensor->rank; ++axis) set_size(tensor, axis, (int)slots[*slot++]);
    if (counts[0] >= 0) cut(tensor, data[at], (int)counts[0], (int)counts[1]);
  }
  return SAMEBITS_OK;
}

samebits_status sb_run_stages(samebits_instance *instance) {
  const samebits_model *model = instance->model;
  uint8_t **regions = instance->regions + SB_FIRST_TENSOR + model->tensor_count; /* a stage's */
  for (int at = 0; at < SB_FIRST_TENSOR; ++at) regions[at] = instance->regions[at];
  instance->run.regions = regions;
  samebits_status status = SAMEBITS_OK;
  for (int at = 0; status == SAMEBITS_OK && at < model->stage_count; ++at)
    status = run_stage(instance, &model->stages[at], &instance->variant->pieces[at], regions);
  return status;
}
