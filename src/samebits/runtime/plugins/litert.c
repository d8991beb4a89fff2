/* LiteRT's external delegate. One node replaces each signature's whole graph.
 *
 * LiteRT does not show a delegate the file, and it gives each operator's options as a structure of
 * its own. But its tensors' data and names point into the file's bytes. So for each compiled file
 * the delegate works out where that would start, and hashes the memory there. */
#include "system.h"

#include <stdlib.h>
#include <string.h>

#include "plugin.h"
#include "tensorflow/lite/c/common.h"

#if !defined(_WIN32)
#include <unistd.h>
#endif

/* Recognition */

/* Under another file the memory may not all be mapped, so the system reads it, and fails instead of
 * crashing. POSIX has no call for that, but a write to a pipe does it. */
static bool hash_memory(uintptr_t address, size_t size, uint8_t digest[SB_HASH_SIZE]) {
#if !defined(_WIN32)
  int ends[2];
  if (pipe(ends) != 0) return false;
#endif
  uint8_t chunk[4096]; /* any pipe holds this much */
  sb_sha256 hash;
  sb_sha256_start(&hash);
  while (hash.length < size) {
    const size_t left = size - (size_t)hash.length;
    const size_t count = left < sizeof chunk ? left : sizeof chunk;
    const void *from = (const void *)(address + (size_t)hash.length);
#if defined(_WIN32)
    if (!ReadProcessMemory(GetCurrentProcess(), from, chunk, count, NULL)) break;
#else
    const ssize_t all = (ssize_t)count;
    if (write(ends[1], from, count) != all || read(ends[0], chunk, count) != all) break;
#endif
    if (!hash.length && (count < 8 || memcmp(chunk + 4, "TFL3", 4) != 0)) break;
    sb_sha256_add(&hash, chunk, count);
  }
#if !defined(_WIN32)
  close(ends[0]);
  close(ends[1]);
#endif
  const bool is_whole = hash.length == size;
  sb_sha256_finish(&hash, digest);
  return is_whole;
}

static bool has_file_of(const TfLiteContext *context, const samebits_model *model) {
  const sb_origin *origin = sb_origin_of(model);
  uintptr_t tried = 0;
  for (const sb_anchor *anchor = origin->anchors; anchor->tensor >= 0; ++anchor) {
    if ((size_t)anchor->tensor >= context->tensors_size) return false;
    const TfLiteTensor *tensor = &context->tensors[anchor->tensor];
    const uintptr_t found = (uintptr_t)(anchor->is_name ? tensor->name : tensor->data.raw_const);
    if (found <= anchor->offset || found - anchor->offset == tried) continue;
    uint8_t digest[SB_HASH_SIZE];
    tried = found - anchor->offset;
    if (hash_memory(tried, origin->file_size, digest) &&
        memcmp(digest, model->file_hash, sizeof digest) == 0)
      return true;
  }
  return false;
}

static const samebits_model *recognise(const TfLiteContext *context, sb_reporter errors) {
  const samebits_model *unanchored = NULL;
  for (const samebits_model *model = sb_models; model < sb_models + sb_model_count; ++model) {
    if (!sb_is_candidate(model, "tflite")) continue;
    if (has_file_of(context, model)) return model;
    if (sb_origin_of(model)->anchors->tensor < 0) unanchored = model;
  }
  if (unanchored) {
    sb_report(errors,
              "this model was not compiled into the library, unless it is %s, which has neither "
              "weights nor names to be recognised by. Export that with its tensors' names.",
              unanchored->name);
  } else {
    sb_report_unknown_model(errors);
  }
  return NULL;
}

/* The node */

static void destroy_node(TfLiteContext *context, void *self) {
  (void)context;
  if (self) sb_node_stop(self);
  free(self);
}

/* LiteRT's Python package joins messages with nothing between them, so ours ends its line. */
static TfLiteStatus finish(TfLiteContext *context, bool succeeded, const char *message) {
  if (!succeeded) context->ReportError(context, "samebits: %s\n", message);
  return succeeded ? kTfLiteOk : kTfLiteError;
}

static sb_view view_of(const TfLiteTensor *tensor) {
  return (sb_view){{tensor->dims->size, tensor->dims->data}, tensor->data.data, tensor->bytes};
}

static bool contains(const int *items, int count, int wanted) {
  while (count && items[count - 1] != wanted) --count;
  return count != 0;
}

/* Null for an output that LiteRT holds already: an input, a constant or an earlier output. */
static TfLiteTensor *output_of(TfLiteContext *context, const TfLiteNode *node, int output) {
  const samebits_model *model = ((sb_node *)node->user_data)->runner.instance->model;
  const int *indices = sb_origin_of(model)->indices + model->input_count, index = indices[output];
  const bool is_ours = contains(node->outputs->data, node->outputs->size, index);
  return is_ours && !contains(indices, output, index) ? &context->tensors[index] : NULL;
}

static bool resize(TfLiteContext *context, TfLiteTensor *tensor, const samebits_tensor *like) {
  TfLiteIntArray *dims = malloc(sizeof *dims + (size_t)like->rank * sizeof(int)); /* LiteRT frees */
  if (!dims) return false;
  dims->size = like->rank;
  for (int axis = 0; axis < like->rank; ++axis) dims->data[axis] = like->shape[axis];
  return context->ResizeTensor(context, tensor, dims) == kTfLiteOk;
}

static bool follow_inputs(sb_node *self, const TfLiteContext *context) {
  const samebits_model *model = self->runner.instance->model;
  for (int at = 0; at < model->input_count; ++at)
    sb_node_set_input(self, at, view_of(&context->tensors[sb_origin_of(model)->indices[at]]));
  return sb_runner_resize(&self->runner);
}

static TfLiteStatus prepare(TfLiteContext *context, TfLiteNode *node) {
  sb_node *self = node->user_data;
  if (!follow_inputs(self, context)) return finish(context, false, self->message);
  const samebits_instance *instance = self->runner.instance;
  for (int at = 0; at < instance->model->output_count; ++at) {
    TfLiteTensor *tensor = output_of(context, node, at);
    if (!tensor) continue;
    if (sb_has_stages(instance->model) && tensor->allocation_type != kTfLiteDynamic) {
      tensor->allocation_type = kTfLiteDynamic;
      tensor->data.data = NULL;
    }
    if (tensor->allocation_type == kTfLiteDynamic) continue;
    if (!resize(context, tensor, samebits_current_output(instance, at))) return kTfLiteError;
  }
  return kTfLiteOk;
}

/* LiteRT's copy is the true one, since apps read, write and reset it without telling a delegate. */
static bool exchange_variables(sb_node *self, const TfLiteContext *context, bool inwards) {
  const samebits_instance *instance = self->runner.instance;
  for (const sb_variable *x = sb_origin_of(instance->model)->variables; x->name; ++x) {
    if (x->index < 0) continue;
    const TfLiteTensor *tensor = &context->tensors[x->index];
    if (tensor->bytes != x->size || !tensor->data.data) {
      return sb_report(self->runner.errors, "variable tensor %d must keep the shape in the file",
                       x->index);
    }
    uint8_t *own = instance->regions[SB_STATE] + x->offset;
    memcpy(inwards ? own : tensor->data.data, inwards ? tensor->data.data : own, x->size);
  }
  return true;
}

static bool run(sb_node *self, TfLiteContext *context, const TfLiteNode *node) {
  if (!follow_inputs(self, context)) return false;
  const samebits_instance *instance = self->runner.instance;
  const samebits_model *model = instance->model;
  for (const sb_constant *frozen = sb_origin_of(model)->frozen; frozen->name; ++frozen) {
    const sb_view given = view_of(&context->tensors[frozen->index]);
    if (!sb_check_frozen(frozen, &given, self->runner.errors)) return false;
  }
  for (int at = 0; at < model->output_count; ++at) {
    const TfLiteTensor *tensor = output_of(context, node, at);
    const bool is_ready = tensor && tensor->allocation_type != kTfLiteDynamic;
    self->tensors[model->input_count + at] = is_ready ? view_of(tensor) : (sb_view){.data = NULL};
  }
  if (!exchange_variables(self, context, true) || !sb_node_run(self)) return false;
  for (int at = 0; at < model->output_count; ++at) {
    TfLiteTensor *tensor = output_of(context, node, at);
    if (!tensor || tensor->allocation_type != kTfLiteDynamic) continue;
    if (!resize(context, tensor, samebits_current_output(instance, at)))
      return sb_report_status(self->runner.errors, SAMEBITS_OUT_OF_MEMORY);
    if (tensor->bytes) memcpy(tensor->data.data, samebits_output_data(instance, at), tensor->bytes);
  }
  return exchange_variables(self, context, false);
}

static TfLiteStatus invoke(TfLiteContext *context, TfLiteNode *node) {
  sb_node *self = node->user_data;
  return finish(context, run(self, context, node), self->message);
}

/* The delegate, which many interpreters may use at once */

typedef struct {
  TfLiteDelegate base;
  sb_plugin_options options;
  const samebits_model *announced;
} delegate;

/* Like LiteRT's own delegates, it says that it is in use, but not again for the same model. */
static void announce(delegate *self, const sb_runner *runner) {
  const samebits_model *model = runner->instance->model;
  const int threads = runner->options.threads;
  if (__atomic_exchange_n(&self->announced, model, __ATOMIC_RELAXED) == model) return;
  sb_inform("the delegate runs all of %s, with %s on %d thread%s.", model->name,
            samebits_isa(runner->instance), threads, threads == 1 ? "" : "s");
}

static TfLiteNode *node_at(TfLiteContext *context, int index) {
  TfLiteNode *node = NULL;
  TfLiteRegistration *registration;
  context->GetNodeAndRegistration(context, index, &node, &registration);
  return node;
}

/* Whether one node for all of `plan` would give just the outputs that were compiled. */
static bool is_whole_graph(TfLiteContext *context, const TfLiteIntArray *plan,
                           const samebits_model *model, sb_reporter errors) {
  for (int at = 0; at < plan->size; ++at) {
    if (node_at(context, plan->data[at])->delegate)
      return sb_report(errors, "another delegate has part of the graph. Apply this one first.");
  }
  TfLiteDelegateParams *parts;
  int count = 0;
  context->PreviewDelegatePartitioning(context, plan, &parts, &count);
  if (count != 1) {
    return sb_report(errors,
                     "LiteRT splits the graph. Leave out the interpreter's options that preserve "
                     "all tensors or that disable the fusion of a delegate's nodes.");
  }
  const int *outputs = sb_origin_of(model)->indices + model->input_count;
  for (int at = 0; at < parts->output_tensors->size; ++at) {
    const int index = parts->output_tensors->data[at];
    if (!contains(outputs, model->output_count, index)) {
      return sb_report(errors,
                       "the app has made tensor %d an output, and compiled code does not keep it. "
                       "`samebits instrument` makes it an output of the file. Compile that.",
                       index);
    }
  }
  return true;
}

static bool replace_graph(TfLiteContext *context, delegate *self, const samebits_model *model,
                          sb_node *first, sb_reporter errors) {
  const TfLiteRegistration registration = {
      .free = destroy_node, .prepare = prepare, .invoke = invoke, .custom_name = "samebits"};
  TfLiteIntArray *plan;
  if (sb_origin_of(model)->obstacle) return sb_report(errors, "%s", sb_origin_of(model)->obstacle);
  if (context->GetExecutionPlan(context, &plan) != kTfLiteOk) return false;
  if (!plan->size) { /* other signatures find their file through the first one's node */
    return first || !sb_next_subgraph(model) ||
           sb_report(errors, "the model's first signature has no operators");
  }
  if (!is_whole_graph(context, plan, model, errors)) return false;
  const int threads = self->options.threads;
  sb_node *made = sb_allocate(errors, 1, sizeof *made);
  if (!made ||
      !sb_node_start(made, model, threads ? threads : context->recommended_num_threads, errors) ||
      context->ReplaceNodeSubsetsWithDelegateKernels(context, registration, plan, &self->base) ||
      context->GetExecutionPlan(context, &plan)) {
    destroy_node(context, made);
    return false;
  }
  node_at(context, plan->data[0])->user_data = made;
  if (first) {
    sb_runner_join(&made->runner, &first->runner);
  } else {
    announce(self, &made->runner);
  }
  return true;
}

static bool is_subgraph(TfLiteContext *context, int index) {
  TfLiteContext *found = NULL;
  if (context->AcquireSubgraphContext(context, index, &found) != kTfLiteOk) return false;
  context->ReleaseSubgraphContext(context, index);
  return found == context;
}

/* The node that has replaced the interpreter's first subgraph, if this delegate made it. */
static sb_node *first_node(TfLiteContext *context, const delegate *self) {
  TfLiteContext *first;
  TfLiteIntArray *plan;
  if (context->AcquireSubgraphContext(context, 0, &first) != kTfLiteOk) return NULL;
  const bool is_single = first->GetExecutionPlan(first, &plan) == kTfLiteOk && plan->size == 1;
  const TfLiteNode *node = is_single ? node_at(first, plan->data[0]) : NULL;
  context->ReleaseSubgraphContext(context, 0);
  return node && node->delegate == &self->base ? node->user_data : NULL;
}

/* Branches and loop bodies are offered too, but are part of the graphs that call them. */
static bool take_if_signature(TfLiteContext *context, delegate *self, sb_reporter errors) {
  sb_node *first = first_node(context, self);
  for (const samebits_model *model = first ? first->runner.instance->model : NULL;
       model && (model = sb_next_subgraph(model));) {
    if (is_subgraph(context, sb_origin_of(model)->subgraph))
      return replace_graph(context, self, model, first, errors);
  }
  return true;
}

/* LiteRT offers each subgraph in turn. */
static TfLiteStatus take(TfLiteContext *context, TfLiteDelegate *base) {
  delegate *self = (delegate *)base;
  char message[SB_MESSAGE_SIZE] = "LiteRT would not hand over the graph";
  const sb_reporter errors = sb_reporter_into(message);
  if (!is_subgraph(context, 0))
    return finish(context, take_if_signature(context, self, errors), message);
  const samebits_model *model = recognise(context, errors);
  const bool is_taken = model && replace_graph(context, self, model, NULL, errors);
  if (is_taken || !self->options.fallback) return finish(context, is_taken, message);
  sb_report((sb_reporter){NULL, NULL}, "%s LiteRT runs the model instead.", message);
  return kTfLiteOk;
}

TfLiteDelegate *tflite_plugin_create_delegate(const char *const *keys, const char *const *values,
                                              size_t count, void (*report_error)(const char *)) {
  char message[SB_MESSAGE_SIZE];
  const sb_reporter errors = report_error ? sb_reporter_into(message) : (sb_reporter){NULL, NULL};
  delegate *self = sb_allocate(errors, 1, sizeof *self);
  bool is_ready = self != NULL;
  for (size_t at = 0; is_ready && at < count; ++at)
    is_ready = sb_set_option(&self->options, keys[at], values[at], errors);
  if (!is_ready) {
    if (report_error) report_error(message);
    free(self);
    return NULL;
  }
  self->base.Prepare = take;
  self->base.flags = kTfLiteDelegateFlagsAllowDynamicTensors;
  return &self->base;
}

void tflite_plugin_destroy_delegate(TfLiteDelegate *base) { free(base); }
