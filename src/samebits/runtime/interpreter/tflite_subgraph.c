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

static const samebits_tensor *current(const sb_subgraph *self, int position) {
  const samebits_instance *instance = self->runner.instance;
  return sb_current(instance, &instance->model->tensors[position]);
}

static samebits_shape shape_of(const TfLiteTensor *tensor) {
  return (samebits_shape){tensor->dims->size, tensor->dims->data};
}

static bool describe(sb_io_tensor *into, const samebits_tensor *from, sb_reporter errors) {
  TfLiteTensor *tensor = &into->tensor;
  TfLiteAffineQuantization *affine = &into->affine;
  const size_t scales = (size_t)from->scale_count;
  tensor->dims = malloc(sizeof *tensor->dims + SB_MAX_RANK * sizeof(int));
  affine->scale = malloc(sizeof *affine->scale + scales * sizeof(float));
  affine->zero_point = malloc(sizeof *affine->zero_point + scales * sizeof(int));
  if (!tensor->dims || !affine->scale || !affine->zero_point)
    return sb_report_status(errors, SAMEBITS_OUT_OF_MEMORY);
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
  sb_subgraph *self =
      sb_allocate(net->errors, 1, sizeof *self + (size_t)io_count * sizeof *self->io);
  if (!self) return NULL;
  self->runner = (sb_runner){.options = net->options, .errors = net->errors};
  self->input_count = model->input_count;
  self->io_count = io_count;
  bool ready = sb_runner_start(&self->runner, model);
#if SB_RANGES
  if (ready && model->ranges) sb_set_symbols(self->runner.instance, model->ranges->initial);
#endif
  for (int at = 0; ready && at < io_count; ++at)
    ready = describe(&self->io[at], current(self, at), net->errors);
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
  if (!sb_runner_takes(&self->runner, input, shape)) return false;
  if (sb_same_shape(shape_of(&self->io[input].tensor), shape)) return true;
  samebits_tensor resized = *current(self, input);
  resized.rank = rank;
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
  for (int at = 0; at < self->input_count; ++at)
    runner->shapes[at] = shape_of(&self->io[at].tensor);
  self->allocated =
      (self->allocated || sb_runner_clear_variable_tensors(runner)) && sb_runner_resize(runner);
  for (int at = 0; self->allocated && at < self->io_count; ++at) {
    set_shape(&self->io[at].tensor, current(self, at));
    self->io[at].tensor.data.data = runner->instance->regions[SB_FIRST_TENSOR + at];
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
  set_running(net, self->runner.instance);
  const samebits_status status = sb_runner_run(&self->runner);
  set_running(net, NULL);
  /* The data, or the length of a state, may have decided an output's size. */
  for (int at = self->input_count; at < self->io_count; ++at)
    set_shape(&self->io[at].tensor, current(self, at));
  return status == SAMEBITS_CANCELLED ? kTfLiteCancelled : sb_tflite_status(status == SAMEBITS_OK);
}
