/* A subgraph of an interpreter: its tensors as apps see them, and its runs. */
#include "tflite.h"

#if SB_RANGES
#include "ranges.h"
#endif

static void set_shape(TfLiteTensor *tensor, const samebits_tensor *like) {
  tensor->bytes = like->byte_size;
  tensor->dims->size = like->rank;
  for (int axis = 0; axis < like->rank; ++axis) tensor->dims->data[axis] = like->shape[axis];
}

static samebits_shape shape_of(const TfLiteTensor *tensor) {
  return (samebits_shape){tensor->dims->size, tensor->dims->data};
}

/* False if there is no memory. */
static bool describe(sb_io_tensor *into, const samebits_tensor *from) {
  TfLiteTensor *tensor = &into->tensor;
  TfLiteAffineQuantization *affine = &into->affine;
  const size_t scales = (size_t)from->scale_count;
  tensor->dims = malloc(sizeof *tensor->dims + SB_MAX_RANK * sizeof(int));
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

sb_subgraph *sb_subgraph_for(TfLiteInterpreter *net, const samebits_model *model) {
  for (sb_runner *x = net->ring; x; x = x->next == net->ring ? NULL : x->next) {
    if (sb_origin_of(x->instance->model)->first_sibling == model) return (sb_subgraph *)x;
  }
  const int io_count = model->input_count + model->output_count;
  sb_subgraph *self = calloc(1, sizeof *self + (size_t)io_count * sizeof *self->io);
  if (!self) return NULL;
  self->runner = (sb_runner){.options = net->options, .errors = net->errors};
  self->input_count = model->input_count;
  self->io_count = io_count;
  bool ready = sb_runner_start(&self->runner, model);
#if SB_RANGES
  if (ready && model->ranges) sb_set_symbols(self->runner.instance, model->ranges->initial);
#endif
  for (int at = 0; ready && at < io_count; ++at)
    ready = describe(&self->io[at], sb_current(self->runner.instance, &model->tensors[at]));
  if (!ready) {
    sb_subgraph_destroy(self);
    return NULL;
  }
  if (net->ring) {
    sb_runner_join(&self->runner, net->ring);
  } else {
    net->ring = &self->runner;
  }
  return self;
}

void sb_subgraph_destroy(sb_subgraph *self) {
  for (int at = 0; at < self->io_count; ++at) {
    free(self->io[at].tensor.dims);
    free(self->io[at].affine.scale);
    free(self->io[at].affine.zero_point);
  }
  sb_runner_stop(&self->runner);
  free(self);
}

bool sb_subgraph_resize(sb_subgraph *self, int input, const int *dims, int rank) {
  if (rank && !dims) return sb_report(self->runner.errors, "the new shape is a null pointer");
  const samebits_shape shape = {rank, dims};
  const samebits_model *model = sb_runner_find(&self->runner, input, shape);
  if (!model) return false;
  if (sb_same_shape(shape_of(&self->io[input].tensor), shape)) return true;
  samebits_tensor resized = model->tensors[input];
  resized.shape = dims;
  resized.byte_size = resized.element_size;
  for (int axis = 0; axis < rank; ++axis) resized.byte_size *= (size_t)dims[axis];
  set_shape(&self->io[input].tensor, &resized);
  self->allocated = false;
  for (int at = 0; at < self->io_count; ++at) self->io[at].tensor.data.data = NULL;
  return true;
}

bool sb_subgraph_allocate(sb_subgraph *self) {
  sb_runner *runner = &self->runner;
  const samebits_model *model = runner->instance->model;
  samebits_shape *shapes = calloc((size_t)self->input_count + 1, sizeof *shapes);
  if (!shapes) return sb_report_status(runner->errors, SAMEBITS_OUT_OF_MEMORY);
  for (int at = 0; at < self->input_count; ++at) shapes[at] = shape_of(&self->io[at].tensor);
  const bool restarts = !self->allocated && runner->last_run && model->state_size;
  self->allocated =
      (!restarts || sb_runner_start(runner, model)) && sb_runner_resize(runner, shapes);
  free(shapes);
  model = runner->instance->model;
  for (int at = 0; self->allocated && at < self->io_count; ++at) {
    set_shape(&self->io[at].tensor, sb_current(runner->instance, &model->tensors[at]));
    self->io[at].tensor.data.data = sb_data_of(runner->instance, &model->tensors[at]);
  }
  return self->allocated;
}

static void lock(TfLiteInterpreter *self) {
  while (__atomic_test_and_set(&self->is_locked, __ATOMIC_ACQUIRE)) continue;
}

static void unlock(TfLiteInterpreter *self) { __atomic_clear(&self->is_locked, __ATOMIC_RELEASE); }

static void set_running(TfLiteInterpreter *self, samebits_instance *instance) {
  lock(self);
  self->running = instance;
  unlock(self);
}

TfLiteStatus TfLiteInterpreterCancel(const TfLiteInterpreter *interpreter) {
  TfLiteInterpreter *self = (TfLiteInterpreter *)(uintptr_t)interpreter;
  if (!self || !self->can_cancel) return kTfLiteError;
  lock(self);
  samebits_cancel(self->running);
  unlock(self);
  return kTfLiteOk;
}

TfLiteStatus sb_subgraph_invoke(sb_subgraph *self, TfLiteInterpreter *net) {
  if (!self->allocated)
    return sb_tflite_status(sb_report(net->errors, "call AllocateTensors first"));
  samebits_instance *instance = self->runner.instance;
  set_running(net, instance);
  const samebits_status status = sb_runner_run(&self->runner);
  set_running(net, NULL);
  for (int at = self->input_count; sb_has_stages(instance->model) && at < self->io_count; ++at)
    set_shape(&self->io[at].tensor, sb_current(instance, &instance->model->tensors[at]));
  return status == SAMEBITS_CANCELLED ? kTfLiteCancelled : sb_tflite_status(status == SAMEBITS_OK);
}
