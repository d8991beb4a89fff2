#include "runner.h"

#include <stdlib.h>
#include <string.h>

#if SB_RANGES
#include "ranges.h"
#endif

#if defined(__ANDROID__)
int __android_log_vprint(int priority, const char *tag, const char *format, va_list arguments);
enum { ANDROID_LOG_ERROR = 6 };
#endif

bool sb_report(sb_reporter to, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  if (to.function) {
    to.function(to.user_data, format, arguments);
  } else {
#if defined(__ANDROID__)
    __android_log_vprint(ANDROID_LOG_ERROR, "samebits", format, arguments);
#else
    fputs("samebits: ", stderr);
    vfprintf(stderr, format, arguments);
    fputs("\n", stderr);
#endif
  }
  va_end(arguments);
  return false;
}

bool sb_report_status(sb_reporter to, samebits_status status) {
  return sb_report(to, "%s", samebits_status_text(status));
}

bool sb_report_unknown_model(sb_reporter to) {
  return sb_report(to,
                   "this model was not compiled into the library, which holds %s%s. "
                   "Run `samebits compile` on it, and use that library.",
                   sb_models[0].name, sb_model_count > 1 ? " and others" : "");
}

static bool report_shape(sb_reporter to, const char *problem, const samebits_failure *why) {
  return sb_report(
      to, "%s: input '%s' got %lld, but %s. `samebits compile --shape` adds shapes and ranges.",
      problem, why->node, (long long)why->value, why->rule);
}

void sb_hash_file(FILE *file, uint8_t digest[SB_HASH_SIZE]) {
  uint8_t chunk[4096];
  sb_sha256 hash;
  sb_sha256_start(&hash);
  for (size_t size; (size = fread(chunk, 1, sizeof chunk, file));)
    sb_sha256_add(&hash, chunk, size);
  fclose(file);
  sb_sha256_finish(&hash, digest);
}

/* State */

/* The first of one model's resource variables that the other does not have in the same form. */
static const char *unshared_resource(const samebits_model *from, const samebits_model *to) {
  const sb_resource *theirs = to->resources;
  for (const sb_resource *own = from->resources; own && own->description; ++own, ++theirs) {
    if (!theirs || !theirs->description || strcmp(own->description, theirs->description) != 0)
      return own->description;
  }
  return NULL;
}

static samebits_status pass_state(samebits_instance *from, samebits_instance *to) {
  const sb_resource *own = from->model->resources, *theirs = to->model->resources;
  if (!own || !own->description) return SAMEBITS_OK;
  uint8_t *before = from->regions[SB_STATE], *after = to->regions[SB_STATE];
  if (from->delegate) {
    const samebits_status status = from->delegate->get_state(from->session, before);
    if (status != SAMEBITS_OK) return status;
  }
  memcpy(after, to->model->initial_state, to->model->state_size);
  for (; own->description; ++own, ++theirs)
    memcpy(after + theirs->offset, before + own->offset, own->size);
  if (to->delegate) to->delegate->set_state(to->session, after);
  return SAMEBITS_OK;
}

bool sb_runner_start(sb_runner *self, const samebits_model *model) {
  const samebits_delegate *delegate = self->options.delegate;
  if (delegate && !sb_is_our_delegate(delegate)) {
    return sb_report(
        self->errors,
        "the delegate was made by another library, or has been deleted. Leave it out, or use "
        "TfLiteGpuDelegateV2Create from a library made by `samebits compile --gpu`.");
  }
  const char *lost = self->last_run ? unshared_resource(self->instance->model, model) : NULL;
  if (lost) {
    return sb_report(self->errors,
                     "the variable %s cannot carry over to inputs of these shapes. Keep the shapes "
                     "the same, or call TfLiteInterpreterResetVariableTensors first.",
                     lost);
  }
  samebits_instance *instance;
  samebits_status status = samebits_create(model, &self->options, &instance);
  if (status == SAMEBITS_OK && self->last_run) status = pass_state(self->instance, instance);
  const char *message = delegate ? delegate->message : NULL;
  if (!message && status != SAMEBITS_OK) message = samebits_status_text(status);
  if (message) sb_report(self->errors, "%s", message);
  if (status != SAMEBITS_OK) {
    samebits_destroy(instance);
    return false;
  }
  samebits_destroy(self->instance);
  self->instance = instance;
  if (!self->next) self->next = self;
  return true;
}

void sb_runner_stop(sb_runner *self) {
  sb_runner *before = self;
  while (before->next && before->next != self) before = before->next;
  before->next = self->next;
  samebits_destroy(self->instance);
}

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

/* Brings the state from a delegate's device, if that has it. */
static bool fetch_state(const sb_runner *self) {
  const samebits_instance *instance = self->instance;
  if (!instance->delegate) return true;
  const samebits_status status =
      instance->delegate->get_state(instance->session, instance->regions[SB_STATE]);
  return status == SAMEBITS_OK || sb_report_status(self->errors, status);
}

static bool copy_variables(const sb_runner *from, sb_runner *to) {
  const sb_shared_variable *all = sb_origin_of(from->instance->model)->shared;
  samebits_instance *instance = to->instance;
  if (!all->name || !sb_origin_of(instance->model)->shared->name) return true;
  if (!fetch_state(from) || !fetch_state(to)) return false;
  for (const sb_shared_variable *own = sb_origin_of(instance->model)->shared; own->name; ++own) {
    const sb_shared_variable *theirs = all;
    while (theirs->name && strcmp(theirs->name, own->name) != 0) ++theirs;
    if (!theirs->name) continue;
    if (strcmp(theirs->type, own->type) != 0) {
      return sb_report(to->errors,
                       "the variable '%s' is %s, and here would have to be %s. Give every "
                       "signature shapes that keep it the same.",
                       own->name, theirs->type, own->type);
    }
    memcpy(instance->regions[SB_STATE] + own->offset,
           from->instance->regions[SB_STATE] + theirs->offset, own->size);
  }
  if (instance->delegate)
    instance->delegate->set_state(instance->session, instance->regions[SB_STATE]);
  return true;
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
    if (!copy_variables(following, self)) return false;
    seen = following->last_run;
  }
}

/* Shapes */

static const samebits_model *first_sibling(const sb_runner *self) {
  return sb_origin_of(self->instance->model)->first_sibling;
}

const samebits_model *sb_runner_find(const sb_runner *self, int input, samebits_shape shape) {
  samebits_failure why = {NULL, NULL, 0};
  for (const samebits_model *model = first_sibling(self); model; model = sb_next_sibling(model)) {
    if (sb_takes_shape(model, input, shape, &why)) return model;
  }
  report_shape(self->errors, "the model was not compiled for that shape", &why);
  return NULL;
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

static bool report_misfit(const sb_runner *self, const samebits_shape *shapes) {
  for (int at = 0; at < self->instance->model->input_count; ++at) {
    bool is_given = true;
    for (int axis = 0; axis < shapes[at].rank; ++axis) is_given &= shapes[at].sizes[axis] >= 0;
    if (is_given && !sb_runner_find(self, at, shapes[at])) return false;
  }
  return sb_report(self->errors,
                   "the inputs' shapes were not compiled in this combination. "
                   "Add it with `samebits compile --shape`.");
}

static bool resize(sb_runner *self, const samebits_shape *shapes, samebits_shape *filled,
                   int *sizes) {
  const samebits_model *model = first_sibling(self);
  while (model && !takes_shapes(model, shapes, filled, sizes)) model = sb_next_sibling(model);
  if (!model) return report_misfit(self, shapes);
  if (model != self->instance->model && !sb_runner_start(self, model)) return false;
  samebits_failure why;
  return samebits_resize(self->instance, filled, model->input_count, &why) == SAMEBITS_OK ||
         report_shape(self->errors, "the shapes do not fit", &why);
}

bool sb_runner_resize(sb_runner *self, const samebits_shape *shapes) {
  if (has_shapes(self->instance, shapes)) return true;
  const size_t count = (size_t)self->instance->model->input_count;
  samebits_shape *filled = calloc(count, sizeof *filled);
  int *sizes = calloc(count, SB_MAX_RANK * sizeof *sizes);
  const bool done = filled && sizes ? resize(self, shapes, filled, sizes)
                                    : sb_report_status(self->errors, SAMEBITS_OUT_OF_MEMORY);
  free(filled);
  free(sizes);
  return done;
}

samebits_status sb_runner_run(sb_runner *self) {
  if (!take_variables(self)) return SAMEBITS_BAD_SHAPE;
  const samebits_status status = samebits_run(self->instance);
  const sb_failure *failure = &self->instance->run.failure;
  if (status == SAMEBITS_INVALID_INPUT) {
    sb_report(self->errors, "node '%s' got %lld, but %s", failure->check->node,
              (long long)failure->value, failure->check->rule);
  } else if (status != SAMEBITS_OK) {
    sb_report_status(self->errors, status);
  }
  return status;
}
