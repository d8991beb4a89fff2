/* A program for sizes that vary. Binding it to the sizes of a call gives an ordinary `sb_program`,
 * so nothing that runs or launches kernels needs to know about symbols. */
#ifndef SAMEBITS_BINDING_H
#define SAMEBITS_BINDING_H

#include "program.h"

enum {
  SB_SIZE_CONSTANT, /* `a` itself */
  SB_SIZE_SYMBOL,   /* the value of symbol `a` */
  SB_SIZE_GUARD,    /* slot `a`, which must not be negative */
  SB_SIZE_ADD,      /* this and the rest combine the slots `a` and `b` */
  SB_SIZE_MUL,
  SB_SIZE_DIV, /* rounds down */
  SB_SIZE_MIN,
  SB_SIZE_MAX
};

/* Row `i` computes slot `i` from earlier slots. */
typedef struct {
  uint8_t op;
  int64_t a;
  uint32_t b;
} sb_size_row;

typedef struct {
  uint32_t count, is_parallel;
} sb_launch_slots;

typedef struct {
  const sb_program *unbound;
  const sb_size_row *rows;
  const uint32_t *ref_slots;           /* for each reference, what to add to its offset */
  const sb_launch_slots *launch_slots; /* for each instruction */
  uint32_t row_count, ref_count;
  uint32_t arena_slot, scratch_slot; /* the bytes that a run needs, in all and for each thread */
} sb_sized_program;

/* The bytes that `sb_bind` needs for `bound`. */
size_t sb_bound_size(const sb_sized_program *program);

/* Computes the `row_count` slots for these values of the symbols, and from them the program `bound`.
 * Returns `row_count`, or else the slot that is a failed guard or overflows. `bound` is then
 * unchanged. */
uint32_t sb_bind(const sb_sized_program *program, const int64_t *symbols, int64_t *slots,
                 sb_program *bound);

#endif
