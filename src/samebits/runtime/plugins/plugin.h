/* What the LiteRT delegate and the ONNX Runtime provider share. */
#ifndef SAMEBITS_PLUGIN_H
#define SAMEBITS_PLUGIN_H

#include "runner.h"
#include "samebits_plugins.h"

typedef struct {
  int threads;   /* zero unless it was given */
  bool fallback; /* leaves a declined model to the runtime, where that is otherwise an error */
} sb_plugin_options;

SB_HIDDEN bool sb_set_option(sb_plugin_options *options, const char *key, const char *value,
                             sb_reporter errors);

/* Whether the model is the first of its siblings, and was compiled from this format. */
SB_HIDDEN bool sb_is_candidate(const samebits_model *model, const char *format);

/* A tensor in the runtime's memory. */
typedef struct {
  samebits_shape shape;
  void *data;
  size_t size;
} sb_view;

SB_HIDDEN bool sb_equals(const sb_constant *constant, const sb_view *tensor);
SB_HIDDEN bool sb_check_frozen(const sb_constant *frozen, const sb_view *given, sb_reporter errors);

/* The one node that replaces a runtime's whole graph. */
typedef struct {
  sb_runner runner;
  sb_view *tensors;              /* the inputs and then the outputs, for the next run */
  char message[SB_MESSAGE_SIZE]; /* the runner reports here once it has started */
} sb_node;

/* `self` starts as zeros. Stop it even if this fails. */
SB_HIDDEN bool sb_node_start(sb_node *self, const samebits_model *model, int threads,
                             sb_reporter errors);
SB_HIDDEN void sb_node_stop(sb_node *self);

SB_HIDDEN void sb_node_set_input(sb_node *self, int input, sb_view tensor);

/* Runs on `tensors`, which have their current sizes, and then forgets them. Where `data` is null
 * the instance's own memory is used, as it must be for outputs whose size the data decides. */
SB_HIDDEN bool sb_node_run(sb_node *self);

#endif
