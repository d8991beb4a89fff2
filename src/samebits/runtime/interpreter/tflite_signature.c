/* TensorFlow Lite's signature runners. */
#include "tflite.h"

struct TfLiteSignatureRunner {
  TfLiteInterpreter *net;
  sb_subgraph *subgraph;
  const sb_signature *signature;
};

/* The file's signature at `index`, and its model, or null. Only compiled ones count. */
static const sb_signature *signature_at(const TfLiteInterpreter *net, int index,
                                        const samebits_model **model) {
  for (*model = net ? net->file : NULL; *model; *model = sb_next_subgraph(*model)) {
    for (const sb_signature *found = sb_origin_of(*model)->signatures; found->key; ++found) {
      if (index-- == 0) return found;
    }
  }
  return NULL;
}

const char *TfLiteInterpreterGetSignatureKey(const TfLiteInterpreter *net, int32_t index) {
  const samebits_model *model;
  const sb_signature *signature = signature_at(net, index, &model);
  return signature ? signature->key : NULL;
}

int32_t TfLiteInterpreterGetSignatureCount(const TfLiteInterpreter *net) {
  int32_t count = 0;
  while (TfLiteInterpreterGetSignatureKey(net, count)) ++count;
  return count;
}

TfLiteSignatureRunner *TfLiteInterpreterGetSignatureRunner(const TfLiteInterpreter *interpreter,
                                                           const char *key) {
  TfLiteInterpreter *net = (TfLiteInterpreter *)(uintptr_t)interpreter;
  if (!net) return NULL;
  const samebits_model *model;
  const sb_signature *signature;
  for (int at = 0; (signature = signature_at(net, at, &model)); ++at) {
    if (key ? strcmp(signature->key, key) == 0 : sb_origin_of(model)->subgraph == 0) break;
  }
  if (!signature) {
    sb_report(net->errors,
              "the library has no signature '%s' for this model. "
              "TfLiteInterpreterGetSignatureKey lists those that were compiled.",
              key ? key : "");
    return NULL;
  }
  sb_subgraph *subgraph = sb_subgraph_for(net, model);
  TfLiteSignatureRunner *self = subgraph ? sb_allocate(net->errors, 1, sizeof *self) : NULL;
  if (self) *self = (TfLiteSignatureRunner){net, subgraph, signature};
  return self;
}

void TfLiteSignatureRunnerDelete(TfLiteSignatureRunner *self) { free(self); }

static size_t count_of(const sb_signature_tensor *tensors) {
  size_t count = 0;
  while (tensors[count].key) ++count;
  return count;
}

static const char *key_at(const sb_signature_tensor *tensors, int32_t index) {
  return index >= 0 && (size_t)index < count_of(tensors) ? tensors[index].key : NULL;
}

/* Its position among the model's tensors, or -1. */
static int find(const TfLiteSignatureRunner *self, bool is_input, const char *key) {
  const sb_signature *own = self->signature;
  for (const sb_signature_tensor *x = is_input ? own->inputs : own->outputs; key && x->key; ++x) {
    if (strcmp(x->key, key) == 0) return x->position;
  }
  sb_report(self->net->errors, "the signature '%s' has no %s '%s'", own->key,
            is_input ? "input" : "output", key ? key : "");
  return -1;
}

size_t TfLiteSignatureRunnerGetInputCount(const TfLiteSignatureRunner *self) {
  return self ? count_of(self->signature->inputs) : 0;
}

size_t TfLiteSignatureRunnerGetOutputCount(const TfLiteSignatureRunner *self) {
  return self ? count_of(self->signature->outputs) : 0;
}

const char *TfLiteSignatureRunnerGetInputName(const TfLiteSignatureRunner *self, int32_t index) {
  return self ? key_at(self->signature->inputs, index) : NULL;
}

const char *TfLiteSignatureRunnerGetOutputName(const TfLiteSignatureRunner *self, int32_t index) {
  return self ? key_at(self->signature->outputs, index) : NULL;
}

TfLiteTensor *TfLiteSignatureRunnerGetInputTensor(TfLiteSignatureRunner *self, const char *name) {
  const int at = self ? find(self, true, name) : -1;
  return at < 0 ? NULL : &self->subgraph->io[at].tensor;
}

const TfLiteTensor *TfLiteSignatureRunnerGetOutputTensor(const TfLiteSignatureRunner *self,
                                                         const char *name) {
  const int at = self ? find(self, false, name) : -1;
  return at < 0 ? NULL : &self->subgraph->io[at].tensor;
}

TfLiteStatus TfLiteSignatureRunnerResizeInputTensor(TfLiteSignatureRunner *self, const char *name,
                                                    const int *dims, int32_t count) {
  const int at = self ? find(self, true, name) : -1;
  return sb_tflite_status(at >= 0 && sb_subgraph_resize(self->subgraph, at, dims, count));
}

TfLiteStatus TfLiteSignatureRunnerAllocateTensors(TfLiteSignatureRunner *self) {
  return sb_tflite_status(self && sb_subgraph_allocate(self->subgraph));
}

TfLiteStatus TfLiteSignatureRunnerInvoke(TfLiteSignatureRunner *self) {
  return self ? sb_subgraph_invoke(self->subgraph, self->net) : kTfLiteError;
}

TfLiteStatus TfLiteSignatureRunnerCancel(TfLiteSignatureRunner *self) {
  return self ? TfLiteInterpreterCancel(self->net) : kTfLiteError;
}
