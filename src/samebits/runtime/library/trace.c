/* A launcher that shows each traced tensor before a later kernel can reuse its memory. So a trace
 * needs little more memory than a plain run, and fits on a microcontroller. */
#include "model.h"

#if __STDC_HOSTED__
#include <stdio.h>
#endif

typedef struct tracer tracer;
struct tracer {
  void (*show)(tracer *self, const samebits_tensor *tensor, const void *data);
  samebits_observer *observer;
  void *context;
  const char *directory;
  samebits_status status;
  const samebits_instance *instance;
  int shown;
};

static void show_complete(tracer *self, uint32_t done_after) {
  const samebits_instance *instance = self->instance;
  const sb_trace *traces = instance->variant->traces;
  while (self->shown < instance->model->tensor_count &&
         traces[self->shown].done_after <= done_after) {
    const samebits_tensor *tensor = &instance->model->tensors[traces[self->shown++].tensor];
    self->show(self, tensor, sb_data_of(instance, tensor));
  }
}

static int launch(sb_run *run, const sb_instruction *instruction) {
  show_complete((tracer *)run->launcher, (uint32_t)(instruction - run->program->instructions));
  sb_run_items(run, instruction, run->scratch, 0, (sb_index)instruction->count);
  return 0;
}

static samebits_status run_with(tracer *self, samebits_instance *instance) {
  if (!instance->variant->traces || sb_is_on_gpu(instance)) return SAMEBITS_NOT_TRACED;
  int (*const usual_launch)(sb_run *, const sb_instruction *) = instance->run.launch;
  void *const usual_launcher = instance->run.launcher;
  self->instance = instance;
  instance->run.launch = launch;
  instance->run.launcher = self;
  const samebits_status status = samebits_run(instance);
  instance->run.launch = usual_launch;
  instance->run.launcher = usual_launcher;
  if (status != SAMEBITS_OK) return status;
  show_complete(self, UINT32_MAX);
  return self->status;
}

static void tell_observer(tracer *self, const samebits_tensor *tensor, const void *data) {
  self->observer(self->context, tensor, data);
}

samebits_status samebits_run_traced(samebits_instance *instance, samebits_observer *observer,
                                    void *context) {
  tracer self = {.show = tell_observer, .observer = observer, .context = context};
  return instance && observer ? run_with(&self, instance) : SAMEBITS_NULL_POINTER;
}

#if __STDC_HOSTED__
static char numpy_kind(samebits_type type) {
  switch (type) {
    case SAMEBITS_BOOL: return 'b';
    case SAMEBITS_BFLOAT16: return 'V'; /* as `np.save` writes it */
    case SAMEBITS_FLOAT16:
    case SAMEBITS_FLOAT32:
    case SAMEBITS_FLOAT64: return 'f';
    case SAMEBITS_INT8:
    case SAMEBITS_INT16:
    case SAMEBITS_INT32:
    case SAMEBITS_INT64: return 'i';
    default: return 'u';
  }
}

static int write_npy(FILE *file, const samebits_tensor *tensor, const void *data) {
  enum { PREAMBLE = 10, HEADER = 246 }; /* holds the largest rank, and aligns the data */
  fwrite("\x93NUMPY\1\0\366\0", 1, PREAMBLE, file);
  int length = fprintf(file, "{'descr': '<%c%d', 'fortran_order': False, 'shape': (",
                       numpy_kind(tensor->type), (int)tensor->element_size);
  for (int axis = 0; axis < tensor->rank; ++axis)
    length += fprintf(file, "%d,", tensor->shape[axis]);
  fprintf(file, "%-*s\n", HEADER - length - 1, ")}");
  fwrite(data, 1, tensor->byte_size, file);
  return !ferror(file);
}

static void dump(tracer *self, const samebits_tensor *tensor, const void *data) {
  const samebits_model *model = self->instance->model;
  const char *name = model->dump_names[tensor - model->tensors];
  char path[FILENAME_MAX];
  const int length = snprintf(path, sizeof path, "%s/%s", self->directory, name);
  FILE *file = length > 0 && length < (int)sizeof path ? fopen(path, "wb") : NULL;
  const int written = file && write_npy(file, tensor, data);
  if (!file || fclose(file) || !written) self->status = SAMEBITS_CANNOT_WRITE;
}
#else
static void dump(tracer *self, const samebits_tensor *tensor, const void *data) {
  (void)tensor, (void)data;
  self->status = SAMEBITS_CANNOT_WRITE;
}
#endif

samebits_status samebits_run_and_dump(samebits_instance *instance, const char *directory) {
  tracer self = {.show = dump, .directory = directory};
  return instance && directory ? run_with(&self, instance) : SAMEBITS_NULL_POINTER;
}
