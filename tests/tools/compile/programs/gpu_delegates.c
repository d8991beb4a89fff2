/* Gives a library with a GPU delegate the wrong delegates, and deletes its own too early. */
#include <assert.h>
#include <stdio.h>
#include <string.h>

#include "samebits_gpu.h"
#include "tensorflow/lite/c/c_api.h"
#include "tensorflow/lite/delegates/gpu/delegate.h"

static char message[256];

static void remember(void *into, const char *format, va_list arguments) {
  vsnprintf(into, sizeof message, format, arguments);
}

static TfLiteInterpreter *create(TfLiteModel *model, void *first, void *second) {
  TfLiteInterpreterOptions *options = TfLiteInterpreterOptionsCreate();
  TfLiteInterpreterOptionsAddDelegate(options, first);
  TfLiteInterpreterOptionsAddDelegate(options, second);
  TfLiteInterpreterOptionsSetErrorReporter(options, remember, message);
  message[0] = 0;
  TfLiteInterpreter *net = TfLiteInterpreterCreate(model, options);
  TfLiteInterpreterOptionsDelete(options);
  return net;
}

int main(int argc, char **argv) {
  TfLiteModel *model = TfLiteModelCreateFromFile(argv[argc - 1]);
  void *ours = TfLiteGpuDelegateV2Create(NULL), *foreign = (void *)16; /* any access faults */
  assert(!create(model, foreign, ours) && strstr(message, "another library"));
  TfLiteGpuDelegateV2Delete(foreign);
  TfLiteGpuDelegateV2Delete(NULL);

  const samebits_options options = {.delegate = foreign};
  samebits_instance *instance;
  samebits_gpu_report report;
  assert(samebits_create(samebits_model_at(0), &options, &instance) == SAMEBITS_BAD_OPTION);
  assert(samebits_gpu_explain(foreign, samebits_model_at(0), &report) == SAMEBITS_BAD_OPTION);
  assert(!*samebits_gpu_message(foreign));

  TfLiteInterpreter *net = create(model, ours, foreign);
  assert(net && strstr(message, "only the first delegate"));
  TfLiteGpuDelegateV2Delete(ours);
  TfLiteGpuDelegateV2Delete(ours);
  assert(!TfLiteInterpreterAllocateTensors(net) && !TfLiteInterpreterInvoke(net));
  TfLiteInterpreterDelete(net);
  assert(!create(model, ours, NULL) && strstr(message, "has been deleted"));
  TfLiteModelDelete(model);
  return 0;
}
