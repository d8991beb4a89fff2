/* Arguments: MODEL, then counts. Runs on 1, 2, 3 up to the count and then zeros, and prints the
 * output's length and elements. */
#include "check.h"
#include "tensorflow/lite/c/c_api.h"

int main(int count, char **arguments) {
  TfLiteModel *model = TfLiteModelCreateFromFile(arguments[1]);
  TfLiteInterpreter *net = TfLiteInterpreterCreate(model, NULL);
  CHECK(TfLiteInterpreterAllocateTensors(net) == kTfLiteOk);
  TfLiteTensor *x = TfLiteInterpreterGetInputTensor(net, 0);
  const TfLiteTensor *y = TfLiteInterpreterGetOutputTensor(net, 0);
  for (int run = 2; run < count; ++run) {
    for (int at = 0; at < TfLiteTensorDim(x, 0); ++at)
      x->data.f[at] = at < atoi(arguments[run]) ? (float)(at + 1) : 0;
    CHECK(TfLiteInterpreterInvoke(net) == kTfLiteOk);
    printf("%d:", (int)TfLiteTensorDim(y, 0));
    for (size_t at = 0; at < TfLiteTensorByteSize(y) / sizeof(float); ++at)
      printf(" %g", y->data.f[at]);
    puts("");
  }
  TfLiteInterpreterDelete(net);
  TfLiteModelDelete(model);
  return 0;
}
