/* TfLiteTensor's fields, in TensorFlow Lite's default layout, for apps that read them directly. */
#ifndef SAMEBITS_TFLITE_COMMON_H
#define SAMEBITS_TFLITE_COMMON_H

#include <stdbool.h>
#include <stddef.h>

#include "c_api_types.h"

#ifdef __cplusplus
extern "C" {
#endif

#if defined(__cplusplus) && defined(__GNUC__) /* flexible array members are C, but work in C++ */
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wpedantic"
#endif
typedef struct TfLiteIntArray {
  int size;
  int data[];
} TfLiteIntArray;

typedef struct TfLiteFloatArray {
  int size;
  float data[];
} TfLiteFloatArray;
#if defined(__cplusplus) && defined(__GNUC__)
#pragma GCC diagnostic pop
#endif

typedef struct TfLiteFloat16 {
  uint16_t data;
} TfLiteFloat16;

typedef union TfLitePtrUnion {
  void *data;
  char *raw;
  const char *raw_const;
  bool *b;
  int8_t *int8;
  uint8_t *uint8;
  int16_t *i16;
  uint16_t *ui16;
  int32_t *i32;
  uint32_t *u32;
  int64_t *i64;
  uint64_t *u64;
  TfLiteFloat16 *f16;
  float *f;
  double *f64;
} TfLitePtrUnion;

typedef enum TfLiteAllocationType {
  kTfLiteMemNone,
  kTfLiteMmapRo,
  kTfLiteArenaRw,
  kTfLiteArenaRwPersistent,
  kTfLiteDynamic
} TfLiteAllocationType;

typedef enum TfLiteQuantizationType {
  kTfLiteNoQuantization,
  kTfLiteAffineQuantization
} TfLiteQuantizationType;

typedef struct TfLiteAffineQuantization {
  TfLiteFloatArray *scale;
  TfLiteIntArray *zero_point;
  int32_t quantized_dimension;
} TfLiteAffineQuantization;

typedef struct TfLiteQuantization {
  TfLiteQuantizationType type;
  void *params; /* a TfLiteAffineQuantization, or null */
} TfLiteQuantization;

struct TfLiteTensor {
  TfLiteType type;
  TfLitePtrUnion data; /* null until TfLiteInterpreterAllocateTensors */
  TfLiteIntArray *dims;
  TfLiteQuantizationParams params;
  TfLiteAllocationType allocation_type;
  size_t bytes;
  const void *allocation;
  const char *name;
  TfLiteDelegate *delegate;
  int buffer_handle;
  bool data_is_stale;
  bool is_variable;
  TfLiteQuantization quantization;
  struct TfLiteSparsity *sparsity;
  const TfLiteIntArray *dims_signature;
};

TFL_CAPI_EXPORT const char *TfLiteTypeGetName(TfLiteType type);

#ifdef __cplusplus
}
#endif

#endif
