/* What a library knows of the file that a model was compiled from. models.c defines the constants.
 *
 * Each signature's subgraph is a model. One that was compiled for several shapes is several models,
 * which are called siblings. */
#ifndef SAMEBITS_ORIGIN_H
#define SAMEBITS_ORIGIN_H

#include <string.h>

#include "model.h"

/* A tensor whose value is part of the compiled code. */
typedef struct {
  const char *name; /* null ends a list */
  int index;        /* in a TFLite subgraph */
  samebits_shape shape;
  const void *data;
  size_t size;
} sb_constant;

typedef enum {
  SB_RESOURCE,        /* keeps its value when the inputs' shapes change */
  SB_SHARED_RESOURCE, /* likewise, and other signatures may use it */
  SB_VARIABLE_TENSOR  /* starts again when the shapes change */
} sb_variable_kind;

/* A tensor of the model's state. */
typedef struct {
  const char *name; /* null ends a list */
  const char *type; /* with its shape */
  sb_variable_kind kind;
  int index; /* of a variable tensor in the model's own subgraph, or else negative */
  size_t offset, size;
} sb_variable;

typedef struct {
  const char *key; /* null ends a list */
  int position;    /* among the model's tensors */
} sb_signature_tensor;

typedef struct {
  const char *key;                             /* null ends a list */
  const sb_signature_tensor *inputs, *outputs; /* sorted by key, as in LiteRT */
} sb_signature;

/* A file of an ONNX model's external data. */
typedef struct {
  const char *location; /* relative to the model's folder. Null ends a list */
  uint8_t hash[SB_HASH_SIZE];
} sb_external_file;

/* An offset in a TFLite file to which a tensor of the first subgraph points, by data or name. */
typedef struct {
  int tensor; /* negative ends a list */
  int is_name;
  size_t offset;
} sb_anchor;

typedef struct {
  const char *format;
  const char *obstacle; /* why no plug-in can take the file's graph, or null */
  const samebits_model *first_sibling;
  const sb_constant *frozen; /* the inputs that --const replaced */
  const sb_variable *variables;

  /* TFLite */
  size_t file_size;
  const sb_anchor *anchors;
  int subgraph;
  const sb_signature *signatures; /* those of the subgraph */
  const int *indices;             /* of the inputs, and then of the outputs */

  /* ONNX */
  const sb_external_file *external;
  const char *const *initializers; /* their names. Null ends the list */
} sb_origin;

SB_HIDDEN extern const sb_origin sb_origins[];

static inline const sb_origin *sb_origin_of(const samebits_model *model) {
  return &sb_origins[model->index];
}

static inline const samebits_model *sb_next_sibling(const samebits_model *model) {
  const samebits_model *first = sb_origin_of(model)->first_sibling;
  while (++model < sb_models + sb_model_count) {
    if (sb_origin_of(model)->first_sibling == first) return model;
  }
  return NULL;
}

/* The first sibling for the next subgraph of the same file that was compiled, or null. */
static inline const samebits_model *sb_next_subgraph(const samebits_model *model) {
  for (const samebits_model *x = model + 1; x < sb_models + sb_model_count; ++x) {
    const int is_other = sb_origin_of(x)->first_sibling == x && sb_origin_of(x)->subgraph;
    if (is_other && memcmp(x->file_hash, model->file_hash, SB_HASH_SIZE) == 0) return x;
  }
  return NULL;
}

#endif
