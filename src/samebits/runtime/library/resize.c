/* The shapes of an instance's tensors. */
#include "model.h"

#if SB_RANGES
#include "ranges.h"
#endif

static int refuse(samebits_failure *why, const samebits_tensor *input, const char *rule,
                  int64_t value) {
  if (why) *why = (samebits_failure){input->name, rule, value};
  return 0;
}

#if SB_RANGES
static size_t first_axis(const samebits_model *model, int input) {
  size_t count = 0;
  while (input--) count += (size_t)model->tensors[input].rank;
  return count;
}

static sb_lengths *lengths_of(const samebits_instance *instance) {
  return SB_AT(sb_lengths, (uintptr_t)instance, instance->variant->pieces->lengths_offset);
}

/* The symbols that are lengths take their values from the state. */
static void add_lengths(const samebits_instance *instance, int64_t *symbols) {
  const sb_ranges *ranges = instance->model->ranges;
  symbols += ranges->symbol_count - ranges->length_count;
  for (int at = 0; at < ranges->length_count; ++at) symbols[at] = lengths_of(instance)->held[at];
}

const sb_piece *sb_bind_piece(samebits_instance *instance, const sb_pieces *own,
                              const int64_t *symbols) {
  int64_t *slots = SB_AT(int64_t, instance, own->slots_offset);
  sb_program *bound = SB_AT(sb_program, instance, own->program_offset);
  const sb_piece *piece = own->pieces;
  while (sb_bind(piece->program, symbols, slots, bound) != piece->program->row_count) {
    if (++piece == own->pieces + own->count) return NULL;
  }
  instance->run.program = bound;
  return piece;
}

int sb_set_symbols(samebits_instance *instance, const int64_t *symbols) {
  const samebits_model *model = instance->model;
  const sb_pieces *own = instance->variant->pieces;
  const sb_piece *piece = sb_bind_piece(instance, own, symbols);
  if (!piece) return 0;

  const int64_t *slots = SB_AT(int64_t, instance, own->slots_offset);
  samebits_tensor *tensors = SB_AT(samebits_tensor, instance, own->tensors_offset);
  int *size = SB_AT(int, instance, own->shapes_offset);
  const sb_axis *axis = model->ranges->axes;
  const uint32_t *slot = piece->output_slots;
  for (int at = 0; at < model->tensor_count; ++at) {
    samebits_tensor *tensor = &tensors[at];
    *tensor = model->tensors[at];
    tensor->shape = size;
    tensor->byte_size = tensor->element_size;
    for (int left = tensor->rank; left; --left, ++size) {
      if (at < model->input_count) {
        *size = axis->symbol < 0 ? axis->low : (int)symbols[axis->symbol];
        ++axis;
      } else {
        *size = (int)slots[*slot++];
      }
      tensor->byte_size *= (size_t)*size;
    }
  }
  sb_lengths *lengths = lengths_of(instance);
  for (int at = 0; at < model->ranges->length_count; ++at) lengths->next[at] = (int)slots[*slot++];
  lengths->is_stale = 0;
  return 1;
}

const samebits_tensor *sb_current(const samebits_instance *instance,
                                  const samebits_tensor *tensor) {
  if (!tensor || !instance->variant->pieces) return tensor;
  const void *tensors = (const uint8_t *)instance + instance->variant->pieces->tensors_offset;
  return (const samebits_tensor *)tensors + (tensor - instance->model->tensors);
}

void sb_get_symbols(const samebits_instance *instance, int64_t *symbols) {
  const samebits_model *model = instance->model;
  const int *sizes = sb_current(instance, model->tensors)->shape;
  for (size_t at = first_axis(model, model->input_count); at--;) {
    const int symbol = model->ranges->axes[at].symbol;
    if (symbol >= 0) symbols[symbol] = sizes[at];
  }
  add_lengths(instance, symbols);
}

samebits_status sb_run_fed_back(samebits_instance *instance) {
  const sb_ranges *ranges = instance->model->ranges;
  sb_lengths *lengths = lengths_of(instance);
  if (lengths->is_stale) {
    int64_t symbols[SB_MAX_SYMBOLS];
    sb_get_symbols(instance, symbols);
    if (!sb_set_symbols(instance, symbols)) {
      instance->run.failure = (sb_failure){&ranges->misfit, symbols[0]};
      return SAMEBITS_BAD_SHAPE;
    }
  }
  const samebits_status status = sb_run_program(instance);
  if (status != SAMEBITS_OK) return status;
  for (int at = 0; at < ranges->length_count; ++at) lengths->held[at] = lengths->next[at];
  lengths->has_run = 1;
  lengths->is_stale = ranges->length_count != 0;
  return SAMEBITS_OK;
}

void sb_reset_lengths(samebits_instance *instance) {
  *lengths_of(instance) = (sb_lengths){{0}, {0}, 0, 1};
}

static int resize_in_ranges(samebits_instance *instance, const samebits_shape *shapes,
                            samebits_failure *why) {
  const samebits_model *model = instance->model;
  const sb_axis *axis = model->ranges->axes;
  int64_t symbols[SB_MAX_SYMBOLS], before[SB_MAX_SYMBOLS];
  for (int at = 0; at < SB_MAX_SYMBOLS; ++at) symbols[at] = -1;
  add_lengths(instance, symbols);
  sb_get_symbols(instance, before);
  const uint32_t pinned = lengths_of(instance)->has_run ? model->ranges->pinned : 0;
  samebits_failure last = {model->ranges->misfit.node, model->ranges->misfit.rule, 0};
  for (int input = 0; input < model->input_count; ++input) {
    for (int at = 0; at < shapes[input].rank; ++at, ++axis) {
      const int size = shapes[input].sizes[at];
      if (axis->symbol < 0) continue;
      if (pinned >> axis->symbol & 1 && size != before[axis->symbol])
        return refuse(why, &model->tensors[input], "the state has another size. Reset it", size);
      if (symbols[axis->symbol] < 0) {
        last.node = model->tensors[input].name;
        last.value = symbols[axis->symbol] = size;
      } else if (symbols[axis->symbol] != size) {
        return refuse(why, &model->tensors[input], axis->equal_rule, size);
      }
    }
  }
  if (sb_set_symbols(instance, symbols)) return 1;
  if (why) *why = last;
  return 0;
}
#endif

int sb_takes_shape(const samebits_model *model, int input, samebits_shape shape,
                   samebits_failure *why) {
  const samebits_tensor *tensor = &model->tensors[input];
  if (shape.rank != tensor->rank)
    return refuse(why, tensor, "the rank must be the one that was compiled", shape.rank);
  for (int at = 0; at < shape.rank; ++at) {
    const int size = shape.sizes[at];
#if SB_RANGES
    if (model->ranges) {
      const sb_axis *axis = model->ranges->axes + first_axis(model, input) + at;
      if (size < axis->low || size > axis->high) return refuse(why, tensor, axis->range_rule, size);
      continue;
    }
#endif
    if (size != tensor->shape[at])
      return refuse(why, tensor, "its shape is fixed. Compile the model for a range", size);
  }
  return 1;
}

samebits_status samebits_resize(samebits_instance *instance, const samebits_shape *shapes,
                                int count, samebits_failure *why) {
  if (why) *why = (samebits_failure){NULL, NULL, 0};
  if (!instance || (count && !shapes)) return SAMEBITS_NULL_POINTER;
  const samebits_model *model = instance->model;
  if (count != model->input_count) return SAMEBITS_BAD_INDEX;
  for (int at = 0; at < count; ++at) {
    if (shapes[at].rank && !shapes[at].sizes) return SAMEBITS_NULL_POINTER;
    if (!sb_takes_shape(model, at, shapes[at], why)) return SAMEBITS_BAD_SHAPE;
  }
#if SB_RANGES
  if (model->ranges && !resize_in_ranges(instance, shapes, why)) return SAMEBITS_BAD_SHAPE;
#endif
  return SAMEBITS_OK;
}

const int *samebits_smallest_shape(const samebits_model *model, int index) {
  const samebits_tensor *tensor = samebits_input(model, index);
#if SB_RANGES
  if (tensor && model->ranges) return model->ranges->smallest + first_axis(model, index);
#endif
  return tensor ? tensor->shape : NULL;
}

const samebits_tensor *samebits_current_input(const samebits_instance *instance, int index) {
  return instance ? sb_current(instance, samebits_input(instance->model, index)) : NULL;
}

const samebits_tensor *samebits_current_output(const samebits_instance *instance, int index) {
  return instance ? sb_current(instance, samebits_output(instance->model, index)) : NULL;
}
