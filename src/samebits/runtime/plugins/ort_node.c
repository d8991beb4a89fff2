/* The fused node: from ONNX Runtime's tensors to a model's, and back. */
#include "system.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "ort.h"

/* An input or output of the graph. */
typedef struct {
  char *name;
  bool is_output;
  int tensor;   /* among the model's, or negative */
  int position; /* among the fused node's inputs or outputs, or negative if it is none of them */
  int rank, sizes[SB_MAX_RANK]; /* as declared, and negative if open. A run sets an input's */
  /* The value that it must have, if `name` is set. For an input that is what --const gave, or an
   * initializer that a run could override. For an output it is what ONNX Runtime folded it to. */
  sb_constant expected;
  void *copy; /* of an initializer */
} io_value;

struct sb_ort_node {
  OrtNodeComputeInfo base;
  sb_ort ort;
  sb_monitor monitor; /* a session may be run from several threads */
  sb_node node;
  io_value *values;
  size_t value_count;
};

static bool read_shape(sb_ort ort, const OrtTensorInfo *info, io_value *into) {
  size_t rank;
  int64_t sizes[SB_MAX_RANK];
  if (!SB_CALL(ort, GetDimensionsCount, info, &rank)) return false;
  bool fits = rank <= SB_MAX_RANK;
  if (fits && !SB_CALL(ort, GetDimensions, info, sizes, rank)) return false;
  for (size_t axis = 0; fits && axis < rank; ++axis) {
    fits = sizes[axis] <= INT_MAX;
    into->sizes[axis] = (int)sizes[axis];
  }
  into->rank = (int)rank;
  return fits || sb_report(ort.errors, "'%s' has too many axes, or too long a one", into->name);
}

static bool read_data(sb_ort ort, const OrtValue *value, sb_view *into) {
  const void *data = NULL;
  const bool done = SB_CALL(ort, GetTensorData, value, &data) &&
                    SB_CALL(ort, GetTensorSizeInBytes, value, &into->size);
  into->data = (void *)(uintptr_t)data; /* only an output's is written */
  return done;
}

static bool read_value(sb_ort ort, const OrtValue *value, io_value *of, sb_view *into) {
  OrtTensorInfo *info = NULL;
  const bool done = SB_CALL(ort, GetTensorTypeAndShape, value, &info) && read_shape(ort, info, of);
  ort.api->ReleaseTensorTypeAndShapeInfo(info);
  into->shape = (samebits_shape){of->rank, of->sizes};
  return done && read_data(ort, value, into);
}

/* Creating and binding */

static bool expect_initializer(sb_ort ort, const OrtValue *value, io_value *own) {
  sb_view view;
  if (!read_value(ort, value, own, &view)) return false;
  int *sizes = own->copy = sb_allocate(ort.errors, sizeof own->sizes + view.size, 1);
  if (!sizes) return false;
  memcpy(sizes, own->sizes, sizeof own->sizes);
  if (view.size) memcpy(sizes + SB_MAX_RANK, view.data, view.size);
  own->expected = (sb_constant){own->name, -1, {own->rank, sizes}, sizes + SB_MAX_RANK, view.size};
  return true;
}

/* The fused node lacks an input that is unused, or whose shape alone was used and has been folded.
 * Its declared shape then says what it was folded to. */
static bool read_declared_shape(sb_ort ort, const OrtValueInfo *info, int rank, io_value *own) {
  const OrtTypeInfo *type;
  const OrtTensorInfo *tensor;
  if (!SB_CALL(ort, GetValueInfoTypeInfo, info, &type) ||
      !SB_CALL(ort, CastTypeInfoToTensorInfo, type, &tensor) || !read_shape(ort, tensor, own))
    return false;
  if (!own->rank) { /* which also stands for an unknown rank */
    for (; own->rank < rank; ++own->rank) own->sizes[own->rank] = -1;
  }
  return true;
}

static bool describe(sb_ort ort, const OrtValueInfo *info, const samebits_model *model,
                     io_value *own) {
  const char *name;
  if (!SB_CALL(ort, GetValueInfoName, info, &name)) return false;
  if (!(own->name = sb_allocate(ort.errors, strlen(name) + 1, 1))) return false;
  memcpy(own->name, name, strlen(name));
  own->tensor = own->position = -1;
  const int first = own->is_output ? model->input_count : 0;
  const int end = model->input_count + (own->is_output ? model->output_count : 0);
  for (int at = first; at < end; ++at) {
    if (strcmp(model->tensors[at].name, name) == 0) own->tensor = at;
  }
  if (!own->is_output && own->tensor >= 0)
    return read_declared_shape(ort, info, model->tensors[own->tensor].rank, own);
  for (const sb_constant *frozen = sb_origin_of(model)->frozen; frozen->name; ++frozen) {
    if (!own->is_output && strcmp(frozen->name, name) == 0) own->expected = *frozen;
  }
  bool is_constant = false;
  const OrtValue *value = NULL;
  if (!SB_CALL(ort, ValueInfo_IsConstantInitializer, info, &is_constant)) return false;
  if (own->expected.name || is_constant != own->is_output) return true;
  return SB_CALL(ort, ValueInfo_GetInitializerValue, info, &value) &&
         (!value || expect_initializer(ort, value, own));
}

static bool describe_graph(sb_ort_node *self, const OrtGraph *graph, const samebits_model *model) {
  const sb_ort ort = self->ort;
  size_t inputs, outputs;
  if (!SB_CALL(ort, Graph_GetNumInputs, graph, &inputs) ||
      !SB_CALL(ort, Graph_GetNumOutputs, graph, &outputs))
    return false;
  const OrtValueInfo **infos = sb_allocate(ort.errors, inputs + outputs, sizeof *infos);
  self->values = sb_allocate(ort.errors, inputs + outputs, sizeof *self->values);
  bool done = infos && self->values && SB_CALL(ort, Graph_GetInputs, graph, infos, inputs) &&
              SB_CALL(ort, Graph_GetOutputs, graph, infos + inputs, outputs);
  for (size_t at = 0; done && at < inputs + outputs; ++at) {
    io_value *own = &self->values[self->value_count++];
    own->is_output = at >= inputs;
    done = describe(ort, infos[at], model, own);
    if (done && !own->is_output && own->tensor >= 0)
      self->node.runner.shapes[own->tensor] = (samebits_shape){own->rank, own->sizes};
  }
  free(infos);
  return done;
}

sb_ort_node *sb_ort_node_create(sb_ort ort, const OrtGraph *graph, const samebits_model *model,
                                int threads) {
  sb_ort_node *self = sb_allocate(ort.errors, 1, sizeof *self);
  if (!self) return NULL;
  sb_monitor_create(&self->monitor);
  self->ort = ort;
  if (sb_node_start(&self->node, model, threads, ort.errors) && describe_graph(self, graph, model))
    return self;
  sb_ort_node_destroy(self);
  return NULL;
}

void sb_ort_node_destroy(sb_ort_node *self) {
  if (!self) return;
  for (size_t at = 0; at < self->value_count; ++at) {
    free(self->values[at].name);
    free(self->values[at].copy);
  }
  sb_node_stop(&self->node);
  sb_monitor_destroy(&self->monitor);
  free(self->values);
  free(self);
}

static bool bind_value(sb_ort_node *self, const OrtValueInfo *info, bool is_output, int position) {
  const char *name;
  if (!SB_CALL(self->ort, GetValueInfoName, info, &name)) return false;
  for (io_value *own = self->values; own < self->values + self->value_count; ++own) {
    const bool is_known = own->tensor >= 0 || own->expected.name;
    if (is_known && own->is_output == is_output && strcmp(own->name, name) == 0) {
      own->position = position;
      return true;
    }
  }
  return sb_report(self->ort.errors, "ONNX Runtime cut the graph at '%s'", name);
}

/* Running */

static bool get_output(sb_ort_node *self, OrtKernelContext *context, const io_value *own,
                       sb_view *into) {
  const samebits_instance *instance = self->node.runner.instance;
  const samebits_tensor *tensor = sb_current(instance, &instance->model->tensors[own->tensor]);
  int64_t sizes[SB_MAX_RANK];
  for (int axis = 0; axis < tensor->rank; ++axis) sizes[axis] = tensor->shape[axis];
  OrtValue *value;
  return SB_CALL(self->ort, KernelContext_GetOutput, context, (size_t)own->position, sizes,
                 (size_t)tensor->rank, &value) &&
         read_data(self->ort, value, into);
}

static bool take_input(sb_ort_node *self, const OrtKernelContext *context, io_value *own) {
  const OrtValue *value;
  sb_view view;
  if (!SB_CALL(self->ort, KernelContext_GetInput, context, (size_t)own->position, &value) ||
      !read_value(self->ort, value, own, &view))
    return false;
  if (own->tensor < 0) return sb_check_frozen(&own->expected, &view, self->ort.errors);
  sb_node_set_input(&self->node, own->tensor, view);
  return true;
}

/* For an output that the run left in the instance. */
static bool hand_over(sb_ort_node *self, OrtKernelContext *context, const io_value *own) {
  const samebits_instance *instance = self->node.runner.instance;
  const samebits_tensor *top = &instance->model->tensors[own->tensor];
  const samebits_tensor *tensor = sb_current(instance, top);
  const samebits_shape shape = {tensor->rank, tensor->shape};
  const sb_view ours = {shape, sb_data_of(instance, top), tensor->byte_size};
  if (own->expected.name && !sb_equals(&own->expected, &ours)) {
    return sb_report(self->ort.errors,
                     "ONNX Runtime has computed output '%s' itself, with other bits. Set the "
                     "session's graph optimization level to ORT_DISABLE_ALL.",
                     own->name);
  }
  if (own->position < 0 || !sb_has_stages(instance->model)) return true;
  sb_view theirs;
  if (!get_output(self, context, own, &theirs)) return false;
  if (ours.size) memcpy(theirs.data, ours.data, ours.size);
  return true;
}

static bool run(sb_ort_node *self, OrtKernelContext *context) {
  io_value *const end = self->values + self->value_count;
  for (io_value *own = self->values; own < end; ++own) {
    if (!own->is_output && own->position >= 0 && !take_input(self, context, own)) return false;
  }
  if (!sb_runner_resize(&self->node.runner)) return false;
  const bool has_output_sizes = !sb_has_stages(self->node.runner.instance->model);
  for (io_value *own = self->values; has_output_sizes && own < end; ++own) {
    if (!own->is_output || own->position < 0) continue;
    if (!get_output(self, context, own, &self->node.tensors[own->tensor])) return false;
  }
  if (!sb_node_run(&self->node)) return false;
  for (io_value *own = self->values; own < end; ++own) {
    if (own->is_output && own->tensor >= 0 && !hand_over(self, context, own)) return false;
  }
  return true;
}

static OrtStatus *compute(OrtNodeComputeInfo *base, void *state, OrtKernelContext *context) {
  sb_ort_node *self = (sb_ort_node *)base;
  (void)state;
  sb_monitor_enter(&self->monitor);
  OrtStatus *status = sb_ort_status(self->ort.api, run(self, context), self->node.message);
  sb_monitor_leave(&self->monitor);
  return status;
}

static OrtStatus *create_state(OrtNodeComputeInfo *base, void *context, void **state) {
  (void)context;
  *state = base;
  return NULL;
}

static void release_state(OrtNodeComputeInfo *base, void *state) { (void)base, (void)state; }

OrtNodeComputeInfo *sb_ort_node_bind(sb_ort_node *self, const OrtNode *fused) {
  const sb_ort ort = self->ort;
  size_t inputs, outputs;
  if (!SB_CALL(ort, Node_GetNumInputs, fused, &inputs) ||
      !SB_CALL(ort, Node_GetNumOutputs, fused, &outputs))
    return NULL;
  const OrtValueInfo **infos = sb_allocate(ort.errors, inputs + outputs, sizeof *infos);
  bool done = infos && SB_CALL(ort, Node_GetInputs, fused, infos, inputs) &&
              SB_CALL(ort, Node_GetOutputs, fused, infos + inputs, outputs);
  for (size_t at = 0; done && at < inputs + outputs; ++at)
    done = bind_value(self, infos[at], at >= inputs, (int)(at < inputs ? at : at - inputs));
  free(infos);
  self->ort.errors = self->node.runner.errors;
  self->base = (OrtNodeComputeInfo){ORT_API_VERSION, create_state, compute, release_state};
  return done ? &self->base : NULL;
}
