/* A loop of multiply-adds and nothing else, to measure the most that this processor can do.
 * SB_HEADER, SB_LANES, SB_REGISTERS and SB_GROUP describe the instruction set. */
#include SB_HEADER

#define JOIN_EXPANDED(a, b) a##b
#define JOIN(a, b) JOIN_EXPANDED(a, b)
#define WIDE(name) JOIN(name, SB_LANES)

enum { ROWS = 5, COLUMNS = SB_REGISTERS / 8, DEPTH = 64 };

/* The operands come from memory, so that the compiler cannot do the work in advance. */
#define PEAK(name, type, terms, add)                                                  \
  double name(type *memory, int repeats) {                                            \
    type sums[ROWS][COLUMNS] = {{{0}}};                                               \
    for (int k = 0; k < repeats * DEPTH; ++k) {                                       \
      const type *x = memory + k % DEPTH, *w = x + ROWS;                              \
      SB_UNROLL for (int row = 0; row < ROWS; ++row) {                                \
        SB_UNROLL for (int column = 0; column < COLUMNS; ++column) {                  \
          sums[row][column] = add(sums[row][column], x[row], w[column]);              \
        }                                                                             \
      }                                                                               \
    }                                                                                 \
    SB_COPY(memory, sums, sizeof sums);                                               \
    return (double)repeats * DEPTH * ROWS * COLUMNS * SB_LANES * terms;               \
  }

/* Each returns its count of multiply-adds. */
#define FLOAT_ADD(sum, x, w) WIDE(sb_fma_f32x)(x, w, sum)
PEAK(sb_float_peak, WIDE(sb_f32x), 1, FLOAT_ADD)
PEAK(sb_integer_peak, WIDE(sb_i32x), SB_GROUP, WIDE(JOIN(JOIN(sb_dot, SB_GROUP), _i32x)))
