/* The types of TensorFlow Lite's C API, as a samebits library provides them. */
#ifndef SAMEBITS_TFLITE_C_API_TYPES_H
#define SAMEBITS_TFLITE_C_API_TYPES_H

#include <stdint.h>

#if defined(_WIN32) && defined(SAMEBITS_BUILDING)
#define TFL_CAPI_EXPORT __declspec(dllexport)
#elif defined(__GNUC__) && !defined(_WIN32)
#define TFL_CAPI_EXPORT __attribute__((visibility("default")))
#else
#define TFL_CAPI_EXPORT
#endif

typedef enum TfLiteStatus {
  kTfLiteOk,
  kTfLiteError,
  kTfLiteDelegateError,
  kTfLiteApplicationError,
  kTfLiteDelegateDataNotFound,
  kTfLiteDelegateDataWriteError,
  kTfLiteDelegateDataReadError,
  kTfLiteUnresolvedOps,
  kTfLiteCancelled,
  kTfLiteOutputShapeNotKnown
} TfLiteStatus;

typedef enum TfLiteType {
  kTfLiteNoType,
  kTfLiteFloat32,
  kTfLiteInt32,
  kTfLiteUInt8,
  kTfLiteInt64,
  kTfLiteString,
  kTfLiteBool,
  kTfLiteInt16,
  kTfLiteComplex64,
  kTfLiteInt8,
  kTfLiteFloat16,
  kTfLiteFloat64,
  kTfLiteComplex128,
  kTfLiteUInt64,
  kTfLiteResource,
  kTfLiteVariant,
  kTfLiteUInt32,
  kTfLiteUInt16,
  kTfLiteInt4,
  kTfLiteBFloat16,
  kTfLiteInt2,
  kTfLiteUInt4,
  kTfLiteFloat8E4M3FN,
  kTfLiteFloat8E5M2
} TfLiteType;

/* real = scale * (stored - zero_point). Both are zero unless the tensor has exactly one scale. */
typedef struct TfLiteQuantizationParams {
  float scale;
  int32_t zero_point;
} TfLiteQuantizationParams;

typedef struct TfLiteTensor TfLiteTensor;
typedef struct TfLiteDelegate TfLiteDelegate;
typedef TfLiteDelegate TfLiteOpaqueDelegate;

#endif
