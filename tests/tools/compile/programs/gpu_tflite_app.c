/* An app that knows only TensorFlow Lite: MODEL's input comes on stdin, its output goes to stdout.
 */
#include <stdio.h>

#include "tensorflow/lite/c/c_api.h"
#include "tensorflow/lite/delegates/gpu/delegate.h"

static char file[1 << 20], input[1 << 16], output[1 << 16];

int main(int argc, char **argv) {
  const size_t file_size = fread(file, 1, sizeof file, fopen(argv[argc - 1], "rb"));
  const size_t input_size = fread(input, 1, sizeof input, stdin);

  TfLiteDelegate *delegate = TfLiteGpuDelegateV2Create(NULL);
  TfLiteModel *model = TfLiteModelCreate(file, file_size);
  TfLiteInterpreterOptions *options = TfLiteInterpreterOptionsCreate();
  TfLiteInterpreterOptionsAddDelegate(options, delegate);
  TfLiteInterpreter *interpreter = TfLiteInterpreterCreate(model, options);
  if (!interpreter) return 3;
  if (TfLiteInterpreterAllocateTensors(interpreter) ||
      TfLiteTensorCopyFromBuffer(TfLiteInterpreterGetInputTensor(interpreter, 0), input,
                                 input_size) ||
      TfLiteInterpreterInvoke(interpreter)) {
    return 4;
  }
  const TfLiteTensor *result = TfLiteInterpreterGetOutputTensor(interpreter, 0);
  if (TfLiteTensorCopyToBuffer(result, output, TfLiteTensorByteSize(result))) return 5;
  fwrite(output, 1, TfLiteTensorByteSize(result), stdout);

  TfLiteInterpreterDelete(interpreter);
  TfLiteInterpreterOptionsDelete(options);
  TfLiteModelDelete(model);
  TfLiteGpuDelegateV2Delete(delegate);
  return 0;
}
