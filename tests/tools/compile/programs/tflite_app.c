/* An app that knows only TensorFlow Lite:  app MODEL INPUT OUTPUT. Valid C and C++. */
#include <stdio.h>

#include "check.h"
#include "tensorflow/lite/c/c_api.h"
#include "tensorflow/lite/c/common.h"

int main(int count, char **arguments) {
  CHECK(count == 4);
  TfLiteModel *model = TfLiteModelCreateFromFile(arguments[1]);
  CHECK(model);
  TfLiteInterpreterOptions *options = TfLiteInterpreterOptionsCreate();
  TfLiteInterpreterOptionsSetNumThreads(options, 2);
  TfLiteInterpreter *interpreter = TfLiteInterpreterCreate(model, options);
  TfLiteInterpreterOptionsDelete(options);
  TfLiteModelDelete(model);
  CHECK(TfLiteInterpreterAllocateTensors(interpreter) == kTfLiteOk);

  TfLiteTensor *input = TfLiteInterpreterGetInputTensor(interpreter, 0);
  void *given = malloc(TfLiteTensorByteSize(input));
  FILE *file = fopen(arguments[2], "rb");
  CHECK(fread(given, TfLiteTensorByteSize(input), 1, file) == 1 && !fclose(file));
  CHECK(TfLiteTensorCopyFromBuffer(input, given, TfLiteTensorByteSize(input)) == kTfLiteOk);
  CHECK(TfLiteInterpreterInvoke(interpreter) == kTfLiteOk);
  CHECK(TfLiteInterpreterInvoke(interpreter) == kTfLiteOk); /* the input is still there */

  const TfLiteTensor *output = TfLiteInterpreterGetOutputTensor(interpreter, 0);
  void *found = malloc(output->bytes);
  CHECK(TfLiteTensorCopyToBuffer(output, found, output->bytes) == kTfLiteOk);
  file = fopen(arguments[3], "wb");
  CHECK(fwrite(found, output->bytes, 1, file) == 1 && !fclose(file));
  free(given);
  free(found);
  TfLiteInterpreterDelete(interpreter);
  return 0;
}
