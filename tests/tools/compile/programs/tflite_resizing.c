/* Arguments: MODEL, then lengths or "reset". Runs on that many ones, and prints each result. */
#include <string.h>

#include "check.h"
#include "tensorflow/lite/c/c_api.h"
#ifdef WITH_GPU
#include "tensorflow/lite/delegates/gpu/delegate.h"
#endif

static void print(void *stream, const char *format, va_list arguments) {
  vfprintf(stream, format, arguments);
}

static void run(TfLiteInterpreter *net, int length) {
  TfLiteTensor *x = TfLiteInterpreterGetInputTensor(net, 0);
  const TfLiteTensor *y = TfLiteInterpreterGetOutputTensor(net, 0);
  const int is_float = x->type == kTfLiteFloat32, sequence[] = {1, length, 1};
  if (TfLiteInterpreterResizeInputTensor(net, 0, is_float ? sequence : &length, x->dims->size))
    return;
  if (TfLiteInterpreterAllocateTensors(net) != kTfLiteOk) return;
  for (int at = 0; at < length; ++at) is_float ? (x->data.f[at] = 1) : (x->data.i32[at] = 1);
  if (TfLiteInterpreterInvoke(net) != kTfLiteOk) return;
  for (int at = 0; at < length; ++at)
    printf("%s%d", at ? " " : "", is_float ? (int)y->data.f[at] : y->data.i32[at]);
}

int main(int count, char **arguments) {
  TfLiteModel *model = TfLiteModelCreateFromFile(arguments[1]);
  TfLiteInterpreterOptions *options = TfLiteInterpreterOptionsCreate();
  TfLiteInterpreterOptionsSetErrorReporter(options, print, stdout);
#ifdef WITH_GPU
  TfLiteInterpreterOptionsAddDelegate(options, TfLiteGpuDelegateV2Create(NULL));
#endif
  TfLiteInterpreter *net = TfLiteInterpreterCreate(model, options);
  for (int at = 2; at < count; ++at) {
    if (strcmp(arguments[at], "reset") == 0) {
      CHECK(TfLiteInterpreterResetVariableTensors(net) == kTfLiteOk);
    } else {
      run(net, atoi(arguments[at]));
      puts("");
    }
  }
  TfLiteInterpreterDelete(net);
  TfLiteInterpreterOptionsDelete(options);
  TfLiteModelDelete(model);
  return 0;
}
