/* A library stores each tensor of weights in one layout, and makes any other from it at start-up.
 * The generated repacked.c defines the tables. */
#ifndef SAMEBITS_REPACK_H
#define SAMEBITS_REPACK_H

#include "program.h"

/* Two int4 share a byte, the first in its low bits, and each is stored plus 8. */
enum {
  SB_AS_INT4, SB_AS_INT8, SB_AS_UINT8, SB_AS_INT16, SB_AS_INT32,
  SB_AS_FLOAT16, SB_AS_BFLOAT16, SB_AS_FLOAT32
};

typedef struct {
  uint32_t count;
  int32_t to, from; /* strides */
} sb_loop;

/* Nested loops over a stored constant. If `run` is not zero, each iteration copies that many bytes,
 * and positions count bytes. Otherwise it converts an element, and positions count elements. */
typedef struct {
  uint32_t source;   /* the constant's offset in `sb_weights` */
  uint32_t to, from; /* the first positions */
  uint32_t first_loop, run;
  int32_t addend;
  uint8_t loop_count, to_type, from_type;
} sb_copy;

typedef struct {
  uint32_t offset, size; /* in the region that it is made in */
  uint32_t first_copy, copy_count;
  uint8_t filler; /* the bytes that no copy writes */
} sb_repacked_block;

SB_HIDDEN extern const uint8_t sb_weights[];
SB_HIDDEN extern const sb_loop sb_loops[];
SB_HIDDEN extern const sb_copy sb_copies[];
SB_HIDDEN extern const sb_repacked_block sb_repacked_blocks[];
SB_HIDDEN extern uint32_t sb_repacked_states[]; /* of each block; zero until it is begun */

/* Makes the block with this number in `region`, which starts as zeros. */
SB_HIDDEN void sb_repack(uint32_t number, uint8_t *region);

/* Returns once these blocks are in `sb_repacked`. Each is made only once, by whichever thread comes
 * first, and then never changes. */
SB_HIDDEN void sb_repack_once(const uint32_t *numbers, size_t count);

#endif
