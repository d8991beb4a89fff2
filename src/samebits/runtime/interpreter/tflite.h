/* TensorFlow Lite's interpreter. Each signature has a subgraph, and the interpreter's own functions
 * run the first. */
#ifndef SAMEBITS_TFLITE_H
#define SAMEBITS_TFLITE_H

#include <stdlib.h>

#include "runner.h"
#include "tensorflow/lite/c/c_api.h"

typedef struct {
  TfLiteTensor tensor;
  TfLiteAffineQuantization affine;
} sb_io_tensor;

typedef struct {
  sb_runner runner; /* its ring has the interpreter's other subgraphs */
  bool allocated;
  int input_count, io_count;
  sb_io_tensor io[]; /* the inputs, then the outputs */
} sb_subgraph;

struct TfLiteInterpreter {
  const samebits_model *file; /* the first model that was compiled from it */
  samebits_options options;
  sb_reporter errors;
  sb_subgraph *first; /* null if only other signatures were compiled */
  sb_runner *ring;    /* of the subgraphs that have been asked for */
  bool can_cancel;
  bool is_locked;             /* guards `running`, which another thread may read */
  samebits_instance *running; /* null between runs, when instances may be replaced */
};

static inline TfLiteStatus sb_tflite_status(bool succeeded) {
  return succeeded ? kTfLiteOk : kTfLiteError;
}

/* Reports what was asked for and will not be done. False if no interpreter may then be made. */
SB_HIDDEN bool sb_apply_options(const TfLiteInterpreterOptions *options, TfLiteInterpreter *net);

/* The interpreter's subgraph for a first sibling, which is made if need be. Null on failure. */
SB_HIDDEN sb_subgraph *sb_subgraph_for(TfLiteInterpreter *net, const samebits_model *model);
SB_HIDDEN void sb_subgraph_destroy(sb_subgraph *self);

SB_HIDDEN bool sb_subgraph_resize(sb_subgraph *self, int input, const int *dims, int rank);
SB_HIDDEN bool sb_subgraph_allocate(sb_subgraph *self);
SB_HIDDEN TfLiteStatus sb_subgraph_invoke(sb_subgraph *self, TfLiteInterpreter *net);

#endif
