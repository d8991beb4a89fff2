/* TensorFlow Lite's models, options and interpreters, on top of samebits.h.
 *
 * A file that was compiled for several shapes is several of our models with one hash. Resizing an
 * input moves the interpreter to the first of them that has the new shapes, or ranges with them. */
#include <stdio.h>
#include <string.h>

#include "config.h"
#include "model.h"
#include "tensorflow/lite/c/c_api.h"

#if SB_RANGES
#include "ranges.h"
#endif

enum { MAX_RANK = 12, MAX_THREADS = SB_THREADS ? 256 : 1 };

typedef struct {
  TfLiteReporter *function;
  void *user_data;
} reporter;

struct TfLiteModel {
  const samebits_model *compiled;
  reporter errors;
};

struct TfLiteInterpreterOptions {
  samebits_options ours;
  bool has_more_delegates;
  reporter errors;
};

typedef struct {
  TfLiteTensor tensor;
  TfLiteAffineQuantization affine;
} io_tensor;

struct TfLiteInterpreter {
  TfLiteInterpreterOptions options;
  samebits_instance *instance;
  bool allocated;
  bool has_run; /* since its state was last reset */
  int io_count;
  io_tensor io[]; /* the inputs, then the outputs */
};

#if defined(__ANDROID__)
int __android_log_vprint(int priority, const char *tag, const char *format, va_list arguments);
enum { ANDROID_LOG_ERROR = 6 };
#endif

/* Returns an error, for the caller to pass on if it is one. */
__attribute__((format(printf, 2, 3))) static TfLiteStatus report(reporter to, const char *format,
                                                                 ...) {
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
  return kTfLiteError;
}

const char *TfLiteVersion(void) { return "2.20.0+samebits"; }

/* Models */

static TfLiteModel *recognise(sb_sha256 *hash, reporter errors) {
  uint8_t digest[SB_HASH_SIZE];
  sb_sha256_finish(hash, digest);
  for (int at = 0; at < sb_model_count; ++at) {
    if (memcmp(digest, sb_models[at].file_hash, sizeof digest) == 0) {
      TfLiteModel *model = malloc(sizeof *model);
      if (model) *model = (TfLiteModel){&sb_models[at], errors};
      return model;
    }
  }
  report(errors,
         "this model was not compiled into the library, which holds %s%s. "
         "Run `samebits compile` on it, and link again.",
         sb_models[0].name, sb_model_count > 1 ? " and others" : "");
  return NULL;
}

TfLiteModel *TfLiteModelCreateWithErrorReporter(const void *data, size_t size,
                                                TfLiteReporter *function, void *user_data) {
  const reporter errors = {function, user_data};
  if (!data) {
    report(errors, "the model's data is null");
    return NULL;
  }
  sb_sha256 hash;
  sb_sha256_start(&hash);
  sb_sha256_add(&hash, data, size);
  return recognise(&hash, errors);
}

TfLiteModel *TfLiteModelCreateFromFileWithErrorReporter(const char *path, TfLiteReporter *function,
                                                        void *user_data) {
  const reporter errors = {function, user_data};
  FILE *file = path ? fopen(path, "rb") : NULL;
  if (!file) {
    report(errors, "cannot open %s. Check the path.", path ? path : "a null path");
    return NULL;
  }
  uint8_t chunk[4096];
  sb_sha256 hash;
  sb_sha256_start(&hash);
  for (size_t size; (size = fread(chunk, 1, sizeof chunk, file));)
    sb_sha256_add(&hash, chunk, size);
  fclose(file);
  return recognise(&hash, errors);
}

TfLiteModel *TfLiteModelCreate(const void *data, size_t size) {
  return TfLiteModelCreateWithErrorReporter(data, size, NULL, NULL);
}

TfLiteModel *TfLiteModelCreateFromFile(const char *path) {
  return TfLiteModelCreateFromFileWithErrorReporter(path, NULL, NULL);
}

void TfLiteModelDelete(TfLiteModel *model) { free(model); }

/* Options */

TfLiteInterpreterOptions *TfLiteInterpreterOptionsCreate(void) {
  return calloc(1, sizeof(TfLiteInterpreterOptions));
}

TfLiteInterpreterOptions *TfLiteInterpreterOptionsCopy(const TfLiteInterpreterOptions *options) {
  TfLiteInterpreterOptions *copy = options ? malloc(sizeof *copy) : NULL;
  if (copy) *copy = *options;
  return copy;
}

void TfLiteInterpreterOptionsDelete(TfLiteInterpreterOptions *options) { free(options); }

void TfLiteInterpreterOptionsSetNumThreads(TfLiteInterpreterOptions *options, int32_t threads) {
  if (options)
    options->ours.threads = threads < 1 ? 1 : threads < MAX_THREADS ? threads : MAX_THREADS;
}

void TfLiteInterpreterOptionsAddDelegate(TfLiteInterpreterOptions *options,
                                         TfLiteOpaqueDelegate *delegate) {
  if (!options || !delegate) return;
  if (options->ours.delegate) {
    options->has_more_delegates = true;
  } else {
    options->ours.delegate = (samebits_delegate *)delegate; /* `instantiate` checks whose it is */
  }
}

void TfLiteInterpreterOptionsSetErrorReporter(TfLiteInterpreterOptions *options,
                                              TfLiteReporter *function, void *user_data) {
  if (options) options->errors = (reporter){function, user_data};
}

/* Interpreters */

static void set_shape(TfLiteTensor *tensor, const samebits_tensor *like) {
  tensor->bytes = like->byte_size;
  tensor->dims->size = like->rank;
  for (int axis = 0; axis < like->rank; ++axis) tensor->dims->data[axis] = like->shape[axis];
}

static samebits_shape shape_of(const TfLiteTensor *tensor) {
  return (samebits_shape){tensor->dims->size, tensor->dims->data};
}

static TfLiteStatus report_shape(const TfLiteInterpreter *self, const char *problem,
                                 const samebits_failure *why) {
  return report(self->options.errors,
                "%s: input '%s' got %lld, but %s. `samebits compile --shape` adds shapes and ranges.",
                problem, why->node, (long long)why->value, why->rule);
}

/* False if there is no memory. */
static bool describe(io_tensor *into, const samebits_tensor *from) {
  TfLiteTensor *tensor = &into->tensor;
  TfLiteAffineQuantization *affine = &into->affine;
  const size_t scales = (size_t)from->scale_count;
  tensor->dims = malloc(sizeof *tensor->dims + MAX_RANK * sizeof(int));
  affine->scale = malloc(sizeof *affine->scale + scales * sizeof(float));
  affine->zero_point = malloc(sizeof *affine->zero_point + scales * sizeof(int));
  if (!tensor->dims || !affine->scale || !affine->zero_point) return false;
  tensor->name = from->name;
  tensor->type = (TfLiteType)from->type;
  tensor->allocation_type = kTfLiteArenaRw;
  tensor->buffer_handle = -1;
  tensor->dims_signature = tensor->dims;
  set_shape(tensor, from);
  if (scales) {
    affine->scale->size = affine->zero_point->size = from->scale_count;
    affine->quantized_dimension = from->scale_axis;
    memcpy(affine->scale->data, from->scales, scales * sizeof(float));
    memcpy(affine->zero_point->data, from->zero_points, scales * sizeof(int));
    tensor->quantization = (TfLiteQuantization){kTfLiteAffineQuantization, affine};
  }
  if (scales == 1) tensor->params = (TfLiteQuantizationParams){*from->scales, *from->zero_points};
  return true;
}

/* The first of one model's resource variables that the other does not have in the same form. */
static const char *unshared_resource(const samebits_model *from, const samebits_model *to) {
  const sb_resource *theirs = to->resources;
  for (const sb_resource *own = from->resources; own && own->description; ++own, ++theirs) {
    if (!theirs || !theirs->description || strcmp(own->description, theirs->description) != 0)
      return own->description;
  }
  return NULL;
}

/* As in TensorFlow Lite, resource variables outlast a resize, and variable tensors start again. */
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

static TfLiteStatus instantiate(TfLiteInterpreter *self, const samebits_model *model) {
  const samebits_delegate *delegate = self->options.ours.delegate;
  if (delegate && !sb_is_our_delegate(delegate)) {
    return report(self->options.errors,
                  "the delegate was made by another library, or has been deleted. Leave it out, or "
                  "use TfLiteGpuDelegateV2Create from a library made by `samebits compile --gpu`.");
  }
  const char *lost = self->has_run ? unshared_resource(self->instance->model, model) : NULL;
  if (lost) {
    return report(self->options.errors,
                  "the variable %s cannot carry over to inputs of these shapes. Keep the shapes "
                  "the same, or call TfLiteInterpreterResetVariableTensors first.",
                  lost);
  }
  samebits_instance *instance;
  samebits_status status = samebits_create(model, &self->options.ours, &instance);
  if (status == SAMEBITS_OK && self->has_run) status = pass_state(self->instance, instance);
  const char *message = delegate ? delegate->message : NULL;
  if (!message && status != SAMEBITS_OK) message = samebits_status_text(status);
  if (message) report(self->options.errors, "%s", message);
  if (status != SAMEBITS_OK) {
    samebits_destroy(instance);
    return kTfLiteError;
  }
  samebits_destroy(self->instance);
  self->instance = instance;
  return kTfLiteOk;
}

TfLiteInterpreter *TfLiteInterpreterCreate(const TfLiteModel *model,
                                           const TfLiteInterpreterOptions *options) {
  if (!model) return NULL;
  const samebits_model *compiled = model->compiled;
  const int io_count = compiled->input_count + compiled->output_count;
  TfLiteInterpreter *self = calloc(1, sizeof *self + (size_t)io_count * sizeof(io_tensor));
  if (!self) return NULL;
  if (options) self->options = *options;
  if (!self->options.errors.function) self->options.errors = model->errors;
  if (self->options.has_more_delegates)
    report(self->options.errors, "only the first delegate is used, since it takes the whole model");
  self->io_count = io_count;
  bool ready = instantiate(self, compiled) == kTfLiteOk;
#if SB_RANGES
  if (ready && compiled->ranges) sb_set_symbols(self->instance, compiled->ranges->initial);
#endif
  for (int at = 0; ready && at < io_count; ++at) {
    ready = describe(&self->io[at], sb_current(self->instance, &compiled->tensors[at]));
  }
  if (ready) return self;
  TfLiteInterpreterDelete(self);
  return NULL;
}

void TfLiteInterpreterDelete(TfLiteInterpreter *self) {
  if (!self) return;
  for (int at = 0; at < self->io_count; ++at) {
    free(self->io[at].tensor.dims);
    free(self->io[at].affine.scale);
    free(self->io[at].affine.zero_point);
  }
  samebits_destroy(self->instance);
  free(self);
}

/* The interpreter's file as compiled for another shape: the next after `model`, or the first. */
static const samebits_model *next_sibling(const TfLiteInterpreter *self,
                                          const samebits_model *model) {
  const samebits_model *own = self->instance->model;
  for (model = model ? model + 1 : sb_models; model < sb_models + sb_model_count; ++model) {
    if (memcmp(model->file_hash, own->file_hash, SB_HASH_SIZE) == 0) return model;
  }
  return NULL;
}

TfLiteStatus TfLiteInterpreterResizeInputTensor(TfLiteInterpreter *self, int32_t index,
                                                const int *dims, int32_t count) {
  TfLiteTensor *tensor = TfLiteInterpreterGetInputTensor(self, index);
  if (!self) return kTfLiteError;
  if (!tensor) return report(self->options.errors, "the model has no input %d", (int)index);
  if (count && !dims) return report(self->options.errors, "the new shape is a null pointer");
  samebits_failure why = {NULL, NULL, 0};
  for (const samebits_model *model = NULL; (model = next_sibling(self, model));) {
    if (!sb_takes_shape(model, index, (samebits_shape){count, dims}, &why)) continue;
    if (count != tensor->dims->size ||
        (count && memcmp(tensor->dims->data, dims, (size_t)count * sizeof *dims) != 0)) {
      samebits_tensor resized = model->tensors[index];
      resized.shape = dims;
      resized.byte_size = resized.element_size;
      for (int axis = 0; axis < count; ++axis) resized.byte_size *= (size_t)dims[axis];
      set_shape(tensor, &resized);
      self->allocated = false;
      for (int at = 0; at < self->io_count; ++at) self->io[at].tensor.data.data = NULL;
    }
    return kTfLiteOk;
  }
  return report_shape(self, "the model was not compiled for that shape", &why);
}

static bool takes_inputs(const samebits_model *model, const TfLiteInterpreter *self) {
  for (int at = 0; at < model->input_count; ++at) {
    if (!sb_takes_shape(model, at, shape_of(&self->io[at].tensor), NULL)) return false;
  }
  return true;
}

static TfLiteStatus resize_instance(TfLiteInterpreter *self) {
  const int count = self->instance->model->input_count;
  samebits_shape *shapes = calloc((size_t)count + 1, sizeof *shapes);
  if (!shapes)
    return report(self->options.errors, "%s", samebits_status_text(SAMEBITS_OUT_OF_MEMORY));
  for (int at = 0; at < count; ++at) shapes[at] = shape_of(&self->io[at].tensor);
  samebits_failure why;
  const samebits_status status = samebits_resize(self->instance, shapes, count, &why);
  free(shapes);
  return status == SAMEBITS_OK ? kTfLiteOk : report_shape(self, "the shapes do not fit", &why);
}

TfLiteStatus TfLiteInterpreterAllocateTensors(TfLiteInterpreter *self) {
  if (!self) return kTfLiteError;
  const samebits_model *model = next_sibling(self, NULL);
  while (model && !takes_inputs(model, self)) model = next_sibling(self, model);
  if (!model) {
    return report(self->options.errors,
                  "the inputs' shapes were not compiled in this combination. "
                  "Add it with `samebits compile --shape`.");
  }
  const bool restarts = !self->allocated && self->has_run && model->state_size;
  if ((model != self->instance->model || restarts) && instantiate(self, model) != kTfLiteOk)
    return kTfLiteError;
  if (SB_RANGES && resize_instance(self) != kTfLiteOk) return kTfLiteError;
  for (int at = 0; at < self->io_count; ++at) {
    set_shape(&self->io[at].tensor, sb_current(self->instance, &model->tensors[at]));
    self->io[at].tensor.data.data = sb_data_of(self->instance, &model->tensors[at]);
  }
  self->allocated = true;
  return kTfLiteOk;
}

TfLiteStatus TfLiteInterpreterInvoke(TfLiteInterpreter *self) {
  if (!self) return kTfLiteError;
  if (!self->allocated)
    return report(self->options.errors, "call TfLiteInterpreterAllocateTensors first");
  self->has_run = true;
  const samebits_status status = samebits_run(self->instance);
  const samebits_model *model = self->instance->model;
  for (int at = model->input_count; sb_has_stages(model) && at < self->io_count; ++at)
    set_shape(&self->io[at].tensor, sb_current(self->instance, &model->tensors[at]));
  if (status == SAMEBITS_OK) return kTfLiteOk;
  if (status == SAMEBITS_INVALID_INPUT) {
    const sb_failure *failure = &self->instance->run.failure;
    return report(self->options.errors, "node '%s' got %lld, but %s", failure->check->node,
                  (long long)failure->value, failure->check->rule);
  }
  return report(self->options.errors, "%s", samebits_status_text(status));
}

TfLiteStatus TfLiteInterpreterResetVariableTensors(TfLiteInterpreter *self) {
  if (!self) return kTfLiteError;
  self->has_run = false;
  return samebits_reset(self->instance) == SAMEBITS_OK ? kTfLiteOk : kTfLiteError;
}

int32_t TfLiteInterpreterGetInputTensorCount(const TfLiteInterpreter *self) {
  return self ? self->instance->model->input_count : 0;
}

int32_t TfLiteInterpreterGetOutputTensorCount(const TfLiteInterpreter *self) {
  return self ? self->instance->model->output_count : 0;
}

TfLiteTensor *TfLiteInterpreterGetInputTensor(const TfLiteInterpreter *self, int32_t index) {
  if (index < 0 || index >= TfLiteInterpreterGetInputTensorCount(self)) return NULL;
  return (TfLiteTensor *)(uintptr_t)&self->io[index].tensor; /* the API drops the const */
}

const TfLiteTensor *TfLiteInterpreterGetOutputTensor(const TfLiteInterpreter *self, int32_t index) {
  if (index < 0 || index >= TfLiteInterpreterGetOutputTensorCount(self)) return NULL;
  return &self->io[self->instance->model->input_count + index].tensor;
}
