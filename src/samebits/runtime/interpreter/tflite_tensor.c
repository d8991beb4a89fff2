/* TensorFlow Lite's accessors for tensors. */
#include <string.h>

#include "tensorflow/lite/c/c_api.h"

const char *TfLiteTypeGetName(TfLiteType type) {
  static const char *const names[] = {
      "NOTYPE",     "FLOAT32",  "INT32",     "UINT8",   "INT64",         "STRING",
      "BOOL",       "INT16",    "COMPLEX64", "INT8",    "FLOAT16",       "FLOAT64",
      "COMPLEX128", "UINT64",   "RESOURCE",  "VARIANT", "UINT32",        "UINT16",
      "INT4",       "BFLOAT16", "INT2",      "UINT4",   "FLOAT8_E4M3FN", "FLOAT8_E5M2",
  };
  return (size_t)type < sizeof names / sizeof *names ? names[type] : "Unknown type";
}

TfLiteType TfLiteTensorType(const TfLiteTensor *x) { return x ? x->type : kTfLiteNoType; }
int32_t TfLiteTensorNumDims(const TfLiteTensor *x) { return x && x->dims ? x->dims->size : -1; }
size_t TfLiteTensorByteSize(const TfLiteTensor *x) { return x ? x->bytes : 0; }
void *TfLiteTensorData(const TfLiteTensor *x) { return x ? x->data.data : NULL; }
const char *TfLiteTensorName(const TfLiteTensor *x) { return x ? x->name : NULL; }

int32_t TfLiteTensorDim(const TfLiteTensor *x, int32_t index) {
  return index >= 0 && index < TfLiteTensorNumDims(x) ? x->dims->data[index] : -1;
}

TfLiteQuantizationParams TfLiteTensorQuantizationParams(const TfLiteTensor *x) {
  const TfLiteQuantizationParams none = {0, 0};
  return x ? x->params : none;
}

static TfLiteStatus copy(const TfLiteTensor *x, void *to, const void *from, size_t size) {
  if (!x || size != x->bytes || (size && !(to && from))) return kTfLiteError;
  if (size) memmove(to, from, size);
  return kTfLiteOk;
}

TfLiteStatus TfLiteTensorCopyFromBuffer(TfLiteTensor *x, const void *data, size_t size) {
  return copy(x, TfLiteTensorData(x), data, size);
}

TfLiteStatus TfLiteTensorCopyToBuffer(const TfLiteTensor *x, void *data, size_t size) {
  return copy(x, data, TfLiteTensorData(x), size);
}
