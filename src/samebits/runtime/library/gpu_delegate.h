/* The programs that a library has for the GPU. The generated gpu_models.c defines the tables. */
#ifndef SAMEBITS_GPU_DELEGATE_H
#define SAMEBITS_GPU_DELEGATE_H

#include "binding.h"
#include "gpu.h"

/* A model's program, or with ranges the one for the sizes that pass its guards. */
typedef struct {
  const sb_gpu_program *program;
  const sb_sized_program *sized;     /* null if the shapes are fixed */
  const int64_t *symbols;            /* large sizes that it takes, for which it is tuned */
  uint32_t first_block, block_count; /* of `sb_repacked_blocks`, which make its weights */
  uint8_t is_untuned;                /* since a run at `symbols` would overfill the state */
  uint8_t has_constant_condition;    /* which the host reads among the weights */
} sb_gpu_piece;

SB_HIDDEN extern const sb_gpu_piece sb_gpu_pieces[];
SB_HIDDEN extern const int sb_gpu_first_pieces[]; /* of each model, and then their count */

#endif
