/* TensorFlow Lite's models and interpreters. */
#include "tflite.h"

struct TfLiteModel {
  const samebits_model *compiled;
  sb_reporter errors;
};

const char *TfLiteVersion(void) { return "2.20.0+samebits"; }
const char *TfLiteExtensionApisVersion(void) { return TfLiteVersion(); }
int TfLiteSchemaVersion(void) { return 3; }

/* Models */

static TfLiteModel *recognise(const uint8_t *digest, sb_reporter errors) {
  for (int at = 0; at < sb_model_count; ++at) {
    if (memcmp(digest, sb_models[at].file_hash, SB_HASH_SIZE) == 0) {
      TfLiteModel *model = sb_allocate(errors, 1, sizeof *model);
      if (model) *model = (TfLiteModel){&sb_models[at], errors};
      return model;
    }
  }
  sb_report_unknown_model(errors);
  return NULL;
}

TfLiteModel *TfLiteModelCreateWithErrorReporter(const void *data, size_t size,
                                                TfLiteReporter *function, void *user_data) {
  const sb_reporter errors = {function, user_data};
  if (!data) {
    sb_report(errors, "the model's data is null");
    return NULL;
  }
  sb_sha256 hash;
  sb_sha256_start(&hash);
  sb_sha256_add(&hash, data, size);
  uint8_t digest[SB_HASH_SIZE];
  sb_sha256_finish(&hash, digest);
  return recognise(digest, errors);
}

TfLiteModel *TfLiteModelCreateFromFileWithErrorReporter(const char *path, TfLiteReporter *function,
                                                        void *user_data) {
  const sb_reporter errors = {function, user_data};
  FILE *file = path ? fopen(path, "rb") : NULL;
  if (!file) {
    sb_report(errors, "cannot open %s. Check the path.", path ? path : "a null path");
    return NULL;
  }
  uint8_t digest[SB_HASH_SIZE];
  sb_hash_file(file, digest);
  return recognise(digest, errors);
}

TfLiteModel *TfLiteModelCreate(const void *data, size_t size) {
  return TfLiteModelCreateWithErrorReporter(data, size, NULL, NULL);
}

TfLiteModel *TfLiteModelCreateFromFile(const char *path) {
  return TfLiteModelCreateFromFileWithErrorReporter(path, NULL, NULL);
}

void TfLiteModelDelete(TfLiteModel *model) { free(model); }

/* Interpreters */

TfLiteInterpreter *TfLiteInterpreterCreate(const TfLiteModel *model,
                                           const TfLiteInterpreterOptions *options) {
  TfLiteInterpreter *self = model ? sb_allocate(model->errors, 1, sizeof *self) : NULL;
  if (!self) return NULL;
  self->file = model->compiled;
  self->errors = model->errors;
  const bool is_allowed = !options || sb_apply_options(options, self);
  sb_subgraph *made = is_allowed ? sb_subgraph_for(self, self->file) : NULL;
  if (!made) {
    free(self);
    return NULL;
  }
  if (sb_origin_of(self->file)->subgraph == 0) self->first = made;
  return self;
}

void TfLiteInterpreterDelete(TfLiteInterpreter *self) {
  if (!self) return;
  while (self->ring->next != self->ring) sb_subgraph_destroy((sb_subgraph *)self->ring->next);
  sb_subgraph_destroy((sb_subgraph *)self->ring);
  free(self);
}

TfLiteStatus TfLiteInterpreterResizeInputTensor(TfLiteInterpreter *self, int32_t index,
                                                const int *dims, int32_t count) {
  if (!self) return kTfLiteError;
  return sb_tflite_status(TfLiteInterpreterGetInputTensor(self, index)
                              ? sb_subgraph_resize(self->first, index, dims, count)
                              : sb_report(self->errors, "the model has no input %d", (int)index));
}

TfLiteStatus TfLiteInterpreterAllocateTensors(TfLiteInterpreter *self) {
  return sb_tflite_status(self && (!self->first || sb_subgraph_allocate(self->first)));
}

TfLiteStatus TfLiteInterpreterInvoke(TfLiteInterpreter *self) {
  if (!self) return kTfLiteError;
  if (self->first) return sb_subgraph_invoke(self->first, self);
  sb_report(self->errors, "the model's first signature was not compiled. Use a signature runner.");
  return kTfLiteError;
}

TfLiteStatus TfLiteInterpreterResetVariableTensors(TfLiteInterpreter *self) {
  return sb_tflite_status(self && sb_runner_reset(self->ring));
}

/* Tensors */

static sb_subgraph *first_of(const TfLiteInterpreter *self) { return self ? self->first : NULL; }

int32_t TfLiteInterpreterGetInputTensorCount(const TfLiteInterpreter *self) {
  return first_of(self) ? self->first->input_count : 0;
}

int32_t TfLiteInterpreterGetOutputTensorCount(const TfLiteInterpreter *self) {
  return first_of(self) ? self->first->io_count - self->first->input_count : 0;
}

TfLiteTensor *TfLiteInterpreterGetInputTensor(const TfLiteInterpreter *self, int32_t index) {
  if (index < 0 || index >= TfLiteInterpreterGetInputTensorCount(self)) return NULL;
  return &self->first->io[index].tensor;
}

const TfLiteTensor *TfLiteInterpreterGetOutputTensor(const TfLiteInterpreter *self, int32_t index) {
  if (index < 0 || index >= TfLiteInterpreterGetOutputTensorCount(self)) return NULL;
  return &self->first->io[self->first->input_count + index].tensor;
}

const int *TfLiteInterpreterInputTensorIndices(const TfLiteInterpreter *self) {
  return self ? sb_origin_of(self->file)->indices : NULL;
}

const int *TfLiteInterpreterOutputTensorIndices(const TfLiteInterpreter *self) {
  if (!self) return NULL;
  return TfLiteInterpreterInputTensorIndices(self) + TfLiteInterpreterGetInputTensorCount(self);
}

int32_t TfLiteInterpreterGetInputTensorIndex(const TfLiteInterpreter *self, int32_t index) {
  if (!TfLiteInterpreterGetInputTensor(self, index)) return -1;
  return TfLiteInterpreterInputTensorIndices(self)[index];
}

int32_t TfLiteInterpreterGetOutputTensorIndex(const TfLiteInterpreter *self, int32_t index) {
  if (!TfLiteInterpreterGetOutputTensor(self, index)) return -1;
  return TfLiteInterpreterOutputTensorIndices(self)[index];
}

TfLiteTensor *TfLiteInterpreterGetTensor(const TfLiteInterpreter *self, int index) {
  if (!self) return NULL;
  for (int at = 0; self->first && at < self->first->io_count; ++at) {
    if (TfLiteInterpreterInputTensorIndices(self)[at] == index) return &self->first->io[at].tensor;
  }
  sb_report(self->errors,
            "tensor %d is not an input or output, and compiled code keeps no others. "
            "`samebits instrument` makes a tensor an output.",
            index);
  return NULL;
}
