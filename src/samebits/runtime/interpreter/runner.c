#include "runner.h"

#include <stdlib.h>

#if SB_RANGES
#include "ranges.h"
#endif

void sb_hash_file(FILE *file, uint8_t digest[SB_HASH_SIZE]) {
  uint8_t chunk[4096];
  sb_sha256 hash;
  sb_sha256_start(&hash);
  for (size_t size; (size = fread(chunk, 1, sizeof chunk, file));)
    sb_sha256_add(&hash, chunk, size);
  fclose(file);
  sb_sha256_finish(&hash, digest);
}

/* Variables */

static bool fetch_state(const samebits_instance *instance, sb_reporter errors) {
  const samebits_status status =
      sb_is_on_gpu(instance) ? sb_delegate_fetch_state(instance) : SAMEBITS_OK;
  return status == SAMEBITS_OK || sb_report_status(errors, status);
}

static void send_state(const samebits_instance *instance) {
  if (sb_is_on_gpu(instance)) sb_delegate_send_state(instance);
}

static const sb_variable *resource_named(const samebits_model *model, const char *name) {
  for (const sb_variable *x = sb_origin_of(model)->variables; x->name; ++x) {
    if (x->kind != SB_VARIABLE_TENSOR && strcmp(x->name, name) == 0) return x;
  }
  return NULL;
}

/* A sibling must take every resource variable. Another signature takes those that it shares. */
static bool copy_resources(const samebits_instance *from, const samebits_instance *to,
                           sb_reporter errors) {
  const sb_origin *origin = sb_origin_of(from->model);
  const bool is_sibling = origin->first_sibling == sb_origin_of(to->model)->first_sibling;
  bool has_copied = false;
  for (const sb_variable *x = origin->variables; x->name; ++x) {
    if (x->kind == SB_VARIABLE_TENSOR) continue;
    const sb_variable *theirs = resource_named(to->model, x->name);
    if (!is_sibling && !(theirs && x->kind == SB_SHARED_RESOURCE)) continue;
    if (!theirs || strcmp(theirs->type, x->type) != 0) {
      return sb_report(errors,
                       "the variable '%s' is %s, and cannot carry over to inputs of these shapes. "
                       "Use shapes that keep it the same, or start a new interpreter or session.",
                       x->name, x->type);
    }
    if (!has_copied && !(fetch_state(from, errors) && fetch_state(to, errors))) return false;
    has_copied = true;
    memcpy(to->regions[SB_STATE] + theirs->offset, from->regions[SB_STATE] + x->offset, x->size);
  }
  if (has_copied) send_state(to);
  return true;
}

bool sb_runner_clear_variable_tensors(sb_runner *self) {
  const samebits_instance *instance = self->instance;
  const samebits_model *model = instance->model;
  bool has_cleared = false;
  for (const sb_variable *x = sb_origin_of(model)->variables; x->name; ++x) {
    if (x->kind != SB_VARIABLE_TENSOR || !x->size) continue;
    if (!has_cleared && !fetch_state(instance, self->errors)) return false;
    has_cleared = true;
    memcpy(instance->regions[SB_STATE] + x->offset, model->initial_state + x->offset, x->size);
  }
  if (has_cleared) send_state(instance);
  return true;
}

/* Instances */

/* Null on failure. */
static samebits_instance *create(const sb_runner *self, const samebits_model *model) {
  const samebits_delegate *delegate = self->options.delegate;
  if (delegate && !(SB_GPU && sb_is_our_delegate(delegate))) {
    sb_report(self->errors,
              "the delegate was made by another library, or has been deleted. Leave it out, or use "
              "TfLiteGpuDelegateV2Create from a library made by `samebits compile --gpu`.");
    return NULL;
  }
  samebits_instance *instance;
  const samebits_status status = samebits_create(model, &self->options, &instance);
  const char *message = SB_GPU && delegate ? sb_delegate_message(delegate) : NULL;
  if (!message && status != SAMEBITS_OK) message = samebits_status_text(status);
  if (message) sb_report(self->errors, "%s", message);
  return instance;
}

bool sb_runner_start(sb_runner *self, const samebits_model *model) {
  const size_t count = (size_t)model->input_count;
  self->next = self;
  return (self->shapes = sb_allocate(self->errors, 2 * count, sizeof *self->shapes)) &&
         (self->sizes = sb_allocate(self->errors, count, SB_MAX_RANK * sizeof *self->sizes)) &&
         (self->instance = create(self, model));
}

void sb_runner_stop(sb_runner *self) {
  sb_runner *before = self;
  while (before->next && before->next != self) before = before->next;
  before->next = self->next;
  samebits_destroy(self->instance);
  free(self->shapes);
  free(self->sizes);
}

/* Whether only the instance knows how much of its state is in use: a cache's length, or a batch. */
static bool has_sized_state(SB_UNUSED const samebits_model *model) {
#if SB_RANGES
  if (model->ranges) return model->ranges->length_count || model->ranges->pinned;
#endif
  return false;
}

static bool move_to(sb_runner *self, const samebits_model *sibling) {
  if (self->last_run && (has_sized_state(self->instance->model) || has_sized_state(sibling))) {
    return sb_report(self->errors,
                     "a state whose size varies cannot carry over from one --shape to another. "
                     "Compile the model with one range that holds both.");
  }
  samebits_instance *instance = create(self, sibling);
  const bool is_ready =
      instance && (!self->last_run || copy_resources(self->instance, instance, self->errors));
  samebits_destroy(is_ready ? self->instance : instance);
  if (is_ready) self->instance = instance;
  return is_ready;
}

/* Signatures */

void sb_runner_join(sb_runner *self, sb_runner *other) {
  self->next = other->next;
  other->next = self;
}

bool sb_runner_reset(sb_runner *self) {
  bool done = true;
  for (sb_runner *x = self; x; x = x->next == self ? NULL : x->next) {
    x->last_run = 0;
    done &= samebits_reset(x->instance) == SAMEBITS_OK;
  }
  return done;
}

/* From each signature that has run since this one did, in the order of their runs. */
static bool take_variables(sb_runner *self) {
  for (uint64_t seen = self->last_run;;) {
    const sb_runner *following = NULL;
    for (const sb_runner *x = self->next; x != self; x = x->next) {
      if (x->last_run > seen && (!following || x->last_run < following->last_run)) following = x;
    }
    if (!following) {
      self->last_run = seen + 1;
      return true;
    }
    if (!copy_resources(following->instance, self->instance, self->errors)) return false;
    seen = following->last_run;
  }
}

/* Shapes */

static const samebits_model *first_sibling(const sb_runner *self) {
  return sb_origin_of(self->instance->model)->first_sibling;
}

/* As --shape spells it, as in 1..4x224x224x3. */
typedef struct {
  char text[SB_MAX_RANK * sizeof "x-2147483648..2147483647"];
} shape_text;

static shape_text text_of(int rank, const int *low, const int *high) {
  shape_text made = {""};
  size_t length = 0;
  for (int axis = 0; axis < rank; ++axis) {
    char *end = made.text + length;
    const size_t room = sizeof made.text - length;
    const char *before = axis ? "x" : "";
    length += (size_t)(low[axis] == high[axis]
                           ? snprintf(end, room, "%s%d", before, low[axis])
                           : snprintf(end, room, "%s%d..%d", before, low[axis], high[axis]));
  }
  return made;
}

/* The smallest ranges that hold both this shape and all that were compiled for the input. */
static shape_text widened(const sb_runner *self, int input, samebits_shape shape) {
  int low[SB_MAX_RANK] = {0}, high[SB_MAX_RANK] = {0};
  for (int axis = 0; axis < shape.rank; ++axis) {
    low[axis] = high[axis] = shape.sizes[axis];
    for (const samebits_model *x = first_sibling(self); x; x = sb_next_sibling(x)) {
      if (x->tensors[input].rank != shape.rank) continue;
      const int least = samebits_smallest_shape(x, input)[axis];
      const int most = x->tensors[input].shape[axis];
      if (least < low[axis]) low[axis] = least;
      if (most > high[axis]) high[axis] = most;
    }
  }
  return text_of(shape.rank, low, high);
}

static bool is_compiled(const sb_runner *self, int input, samebits_shape shape) {
  const samebits_model *model = first_sibling(self);
  while (model && !sb_takes_shape(model, input, shape, NULL)) model = sb_next_sibling(model);
  return model != NULL;
}

static bool is_complete(samebits_shape shape) {
  while (shape.rank > 0 && shape.sizes[shape.rank - 1] >= 0) --shape.rank;
  return shape.rank == 0;
}

/* Says which options would add `shapes`, which are those of `count` inputs from `first` on. */
static bool report_shapes(const sb_runner *self, int first, const samebits_shape *shapes,
                          int count) {
  char options[SB_MESSAGE_SIZE] = "";
  const char *name = NULL;
  shape_text given = {""};
  for (int at = 0; at < count; ++at) {
    const samebits_shape shape = shapes[at];
    const samebits_tensor *input = &first_sibling(self)->tensors[first + at];
    if (!is_complete(shape) || is_compiled(self, first + at, shape)) continue;
    if (shape.rank != input->rank) {
      return sb_report(self->errors, "input '%s' was given %d axes. Give it %d.", input->name,
                       shape.rank, input->rank);
    }
    if (!name) name = input->name, given = text_of(shape.rank, shape.sizes, shape.sizes);
    const shape_text wider = widened(self, first + at, shape);
    const size_t length = strlen(options);
    snprintf(options + length, sizeof options - length, " --shape \"%s=%s\"", input->name,
             wider.text);
  }
  if (!name) {
    return sb_report(self->errors,
                     "the inputs' shapes were not compiled in this combination. "
                     "Run `samebits compile` again with one more --shape for each input.");
  }
  return sb_report(self->errors,
                   "input '%s' has the shape %s, which was not compiled into the library. "
                   "Run `samebits compile` again with%s",
                   name, given.text, options);
}

bool sb_runner_takes(const sb_runner *self, int input, samebits_shape shape) {
  if (!is_complete(shape)) return sb_report(self->errors, "a shape cannot have a negative size");
  return is_compiled(self, input, shape) || report_shapes(self, input, &shape, 1);
}

static bool has_shapes(const samebits_instance *instance, const samebits_shape *shapes) {
  for (int at = 0; at < instance->model->input_count; ++at) {
    const samebits_tensor *input = samebits_current_input(instance, at);
    if (shapes[at].rank != input->rank) return false;
    for (int axis = 0; axis < input->rank; ++axis) {
      if (shapes[at].sizes[axis] >= 0 && shapes[at].sizes[axis] != input->shape[axis]) return false;
    }
  }
  return true;
}

/* For an axis that may have any size: that of an axis which is tied to it, or else its lowest. */
static int free_size(const samebits_model *model, const samebits_shape *shapes, int input,
                     int axis) {
  const int *lowest = samebits_smallest_shape(model, input) + axis;
#if SB_RANGES
  if (!model->ranges) return *lowest;
  const sb_axis *other = model->ranges->axes, *own = other + (lowest - model->ranges->smallest);
  for (int at = 0; own->symbol >= 0 && at < model->input_count; ++at) {
    for (int n = 0; n < model->tensors[at].rank; ++n, ++other) {
      const bool is_given = n < shapes[at].rank && shapes[at].sizes[n] >= 0;
      if (is_given && other->symbol == own->symbol) return shapes[at].sizes[n];
    }
  }
#endif
  (void)shapes;
  return *lowest;
}

/* Whether the model takes each of the shapes. `filled` gets them without negative sizes. */
static bool takes_shapes(const samebits_model *model, const samebits_shape *shapes,
                         samebits_shape *filled, int *sizes) {
  for (int at = 0; at < model->input_count; ++at, sizes += SB_MAX_RANK) {
    if (shapes[at].rank != model->tensors[at].rank) return false;
    for (int axis = 0; axis < shapes[at].rank; ++axis) {
      const int size = shapes[at].sizes[axis];
      sizes[axis] = size >= 0 ? size : free_size(model, shapes, at, axis);
    }
    filled[at] = (samebits_shape){shapes[at].rank, sizes};
    if (!sb_takes_shape(model, at, filled[at], NULL)) return false;
  }
  return true;
}

bool sb_runner_resize(sb_runner *self) {
  const samebits_shape *shapes = self->shapes;
  if (has_shapes(self->instance, shapes)) return true;
  const samebits_model *model = first_sibling(self);
  samebits_shape *filled = self->shapes + model->input_count;
  while (model && !takes_shapes(model, shapes, filled, self->sizes)) model = sb_next_sibling(model);
  if (!model) return report_shapes(self, 0, shapes, self->instance->model->input_count);
  if (model != self->instance->model && !move_to(self, model)) return false;
  samebits_failure why;
  return samebits_resize(self->instance, filled, model->input_count, &why) == SAMEBITS_OK ||
         sb_report(self->errors, "input '%s' got %lld, but %s", why.node, (long long)why.value,
                   why.rule);
}

samebits_status sb_runner_run(sb_runner *self) {
  if (!take_variables(self)) return SAMEBITS_BAD_SHAPE;
  const samebits_status status = samebits_run(self->instance);
  const sb_failure *failure = &self->instance->run.failure;
  if (status == SAMEBITS_INVALID_INPUT || status == SAMEBITS_BAD_SHAPE) {
    sb_report(self->errors, "%s '%s' got %lld, but %s",
              status == SAMEBITS_BAD_SHAPE ? "input" : "node", failure->check->node,
              (long long)failure->value, failure->check->rule);
  } else if (status != SAMEBITS_OK) {
    sb_report_status(self->errors, status);
  }
  return status;
}
