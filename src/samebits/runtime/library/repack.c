/* Runs the copies of repack.h. */
#include "system.h"

#include "arithmetic.h"
#include "float_mode.h"
#include "repack.h"

#define SPECIALISED static inline __attribute__((always_inline))

/* An integer's value, or the bits of a float as a float32. */
SPECIALISED int32_t load(const uint8_t *data, ptrdiff_t at, int type) {
  const void *elements = data;
  switch (type) {
    case SB_AS_INT4: return (data[at >> 1] >> (at & 1) * 4 & 15) - 8;
    case SB_AS_INT8: return ((const int8_t *)elements)[at];
    case SB_AS_UINT8: return data[at];
    case SB_AS_INT16: return ((const int16_t *)elements)[at];
    case SB_AS_FLOAT16:
      return (int32_t)sb_bits_of_f32(sb_cast_f16_to_f32(((const uint16_t *)elements)[at]));
    case SB_AS_BFLOAT16: return (int32_t)((uint32_t)((const uint16_t *)elements)[at] << 16);
    default: return ((const int32_t *)elements)[at];
  }
}

SPECIALISED void store(uint8_t *data, ptrdiff_t at, int type, int32_t value) {
  void *elements = data;
  switch (type) {
    case SB_AS_INT4: /* the filler is 8 */
      data[at >> 1] ^= (uint8_t)((value & 15) << (at & 1) * 4);
      break;
    case SB_AS_INT8:
    case SB_AS_UINT8: data[at] = (uint8_t)value; break;
    case SB_AS_INT16: ((int16_t *)elements)[at] = (int16_t)value; break;
    default: ((int32_t *)elements)[at] = value;
  }
}

/* The two innermost loops, since the last may have only a few iterations. */
typedef struct {
  uint8_t *destination;
  const uint8_t *source;
  sb_loop outer, inner;
  int32_t addend;
} plane;

SPECIALISED void copy_plane(plane p, ptrdiff_t to, ptrdiff_t from, size_t run, int to_type,
                            int from_type) {
  for (uint32_t rows = p.outer.count; rows; --rows, to += p.outer.to, from += p.outer.from) {
    ptrdiff_t a = to, b = from;
    for (uint32_t left = p.inner.count; left; --left, a += p.inner.to, b += p.inner.from) {
      if (run) {
        __builtin_memcpy(p.destination + a, p.source + b, run);
      } else {
        store(p.destination, a, to_type, load(p.source, b, from_type) + p.addend);
      }
    }
  }
}

static void copy_nest(const sb_copy *copy, uint8_t *destination, ptrdiff_t to, ptrdiff_t from,
                      int depth) {
  const sb_loop *loop = sb_loops + copy->first_loop + depth, once = {1, 0, 0};
  const int left = copy->loop_count - depth;
  if (left > 2) {
    for (uint32_t count = loop->count; count; --count, to += loop->to, from += loop->from)
      copy_nest(copy, destination, to, from, depth + 1);
    return;
  }
  const plane p = {destination, sb_weights + copy->source, left == 2 ? loop[0] : once,
                   left ? loop[left - 1] : once, copy->addend};
  /* The usual cases get code of their own. */
  if (copy->run == 1) {
    copy_plane(p, to, from, 1, 0, 0);
  } else if (copy->run == 2) {
    copy_plane(p, to, from, 2, 0, 0);
  } else if (copy->run == 4) {
    copy_plane(p, to, from, 4, 0, 0);
  } else if (!copy->run && copy->to_type == SB_AS_INT16 && copy->from_type == SB_AS_INT8) {
    copy_plane(p, to, from, 0, SB_AS_INT16, SB_AS_INT8);
  } else {
    copy_plane(p, to, from, copy->run, copy->to_type, copy->from_type);
  }
}

void sb_repack(uint32_t number, uint8_t *region) {
  const sb_repacked_block *block = &sb_repacked_blocks[number];
  const sb_copy *copy = sb_copies + block->first_copy;
  const sb_float_mode callers = sb_swap_float_mode(SB_IEEE_MODE); /* for denormal float16 */
  if (block->filler) __builtin_memset(region + block->offset, block->filler, block->size);
  for (uint32_t left = block->copy_count; left; --left, ++copy)
    copy_nest(copy, region + block->offset, copy->to, copy->from, 0);
  sb_swap_float_mode(callers);
}

void sb_repack_once(const uint32_t *numbers, size_t count) {
  enum { NOT_BEGUN, BEGUN, MADE };
  for (size_t at = 0; at < count; ++at) {
    uint32_t *state = &sb_repacked_states[numbers[at]], found = NOT_BEGUN;
    if (__atomic_compare_exchange_n(state, &found, BEGUN, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
      sb_repack(numbers[at], sb_repacked);
      __atomic_store_n(state, MADE, __ATOMIC_RELEASE);
    }
  }
  for (size_t at = 0; at < count; ++at) {
    while (__atomic_load_n(&sb_repacked_states[numbers[at]], __ATOMIC_ACQUIRE) != MADE)
      sb_thread_yield();
  }
}
