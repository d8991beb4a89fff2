#include "plugin.h"

#include <stdlib.h>

static bool parse(const char *text, int low, int high, int *number) {
  const char *digit = text;
  for (*number = 0; *digit >= '0' && *digit <= '9' && *number <= high; ++digit)
    *number = *number * 10 + (*digit - '0');
  return digit != text && !*digit && *number >= low && *number <= high;
}

bool sb_set_option(sb_plugin_options *options, const char *key, const char *value,
                   sb_reporter errors) {
  if (strcmp(key, "threads") == 0) {
    return parse(value, 1, SB_MAX_THREADS, &options->threads) ||
           sb_report(errors, "threads is '%s'. Give 1 to %d.", value, SB_MAX_THREADS);
  }
  if (strcmp(key, "fallback") == 0) {
    int number;
    if (!parse(value, 0, 1, &number))
      return sb_report(errors, "fallback is '%s'. Give 0 or 1.", value);
    options->fallback = number;
    return true;
  }
  return sb_report(errors, "there is no option '%s'. Use threads or fallback.", key);
}

bool sb_is_candidate(const samebits_model *model, const char *format) {
  const sb_origin *origin = sb_origin_of(model);
  return origin->first_sibling == model && strcmp(origin->format, format) == 0;
}

bool sb_equals(const sb_constant *constant, const sb_view *tensor) {
  return sb_same_shape(constant->shape, tensor->shape) && constant->size == tensor->size &&
         (!tensor->size || (tensor->data && !memcmp(constant->data, tensor->data, tensor->size)));
}

bool sb_check_frozen(const sb_constant *frozen, const sb_view *given, sb_reporter errors) {
  return sb_equals(frozen, given) ||
         sb_report(errors,
                   "input '%s' does not have the value that was compiled into the library. "
                   "Give it that value, or compile the model with this one.",
                   frozen->name);
}

bool sb_node_start(sb_node *self, const samebits_model *model, int threads, sb_reporter errors) {
  self->runner = (sb_runner){.options.threads = sb_usable_threads(threads), .errors = errors};
  self->tensors = sb_allocate(errors, (size_t)model->tensor_count, sizeof *self->tensors);
  const bool has_started = self->tensors && sb_runner_start(&self->runner, model);
  self->runner.errors = sb_reporter_into(self->message);
  return has_started;
}

void sb_node_stop(sb_node *self) {
  sb_runner_stop(&self->runner);
  free(self->tensors);
}

void sb_node_set_input(sb_node *self, int input, sb_view tensor) {
  self->tensors[input] = tensor;
  self->runner.shapes[input] = tensor.shape;
}

/* Kernels need only each element's alignment, but assume that no output overlaps an input. */
static bool can_use_in_place(const samebits_model *model, const sb_view *tensors, int index) {
  const uintptr_t start = (uintptr_t)tensors[index].data, end = start + tensors[index].size;
  if (start % model->tensors[index].element_size) return false;
  for (int at = 0; index >= model->input_count && at < model->input_count; ++at) {
    const uintptr_t other = (uintptr_t)tensors[at].data;
    if (start < other + tensors[at].size && other < end) return false;
  }
  return true;
}

static bool run_on(sb_runner *runner, const sb_view *tensors) {
  samebits_instance *instance = runner->instance;
  const samebits_model *model = instance->model;
  const int count = model->input_count + model->output_count;
  uint8_t **regions = instance->regions + SB_FIRST_TENSOR;
  for (int at = 0; at < count; ++at) {
    const sb_view *tensor = &tensors[at];
    regions[at] = (uint8_t *)instance + instance->variant->offsets[SB_FIRST_TENSOR + at];
    if (!tensor->data) continue;
    if (tensor->size != sb_current(instance, &model->tensors[at])->byte_size) {
      return sb_report(runner->errors, "the runtime holds '%s' in another type than the library",
                       model->tensors[at].name);
    }
    if (can_use_in_place(model, tensors, at)) {
      regions[at] = tensor->data;
    } else if (at < model->input_count) {
      memcpy(regions[at], tensor->data, tensor->size);
    }
  }
  if (sb_runner_run(runner) != SAMEBITS_OK) return false;
  for (int at = model->input_count; at < count; ++at) {
    const sb_view *tensor = &tensors[at];
    if (tensor->data && tensor->data != regions[at])
      memcpy(tensor->data, regions[at], tensor->size);
  }
  return true;
}

bool sb_node_run(sb_node *self) {
  const samebits_model *model = self->runner.instance->model;
  const bool has_run = run_on(&self->runner, self->tensors);
  for (int at = 0; at < model->input_count + model->output_count; ++at)
    self->tensors[at].data = NULL;
  return has_run;
}
