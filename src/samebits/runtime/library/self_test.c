/* Generates inputs and hashes outputs exactly as tools/compile/self_test.py did at compile time. */
#include "arithmetic.h"
#include "float_mode.h"
#include "model.h"

#if SB_RANGES
#include "ranges.h"
#endif

enum { ROUNDS = 2 }; /* the second run starts from the state that the first left */

static uint32_t scramble(uint32_t x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

/* A finite float32, rounded to bfloat16. */
static uint32_t upper_half(uint32_t bits) { return (bits + 0x7fffu + (bits >> 16 & 1)) >> 16; }

/* Floats lie in [-1, 1), and narrow integers anywhere. Wide ones may be indices, so are 0 or 1. */
static uint64_t element_bits(const samebits_tensor *tensor, sb_input_range range, uint32_t random) {
  const int32_t whole = range.count ? (int32_t)((uint32_t)range.low + random % range.count) : 0;
  const float real =
      range.count ? (float)whole : (float)((int32_t)(random >> 8) - 0x800000) * 0x1p-23f;
  switch (tensor->type) {
    case SAMEBITS_FLOAT16: return sb_cast_f32_to_f16(real);
    case SAMEBITS_BFLOAT16: return upper_half(sb_bits_of_f32(real));
    case SAMEBITS_FLOAT32: return sb_bits_of_f32(real);
    case SAMEBITS_FLOAT64: return sb_bits_of_f64(real);
    default: break;
  }
  if (range.count) return (uint64_t)whole;
  return tensor->type == SAMEBITS_BOOL || tensor->element_size > 2 ? random & 1 : random;
}

static void fill(const samebits_tensor *tensor, sb_input_range range, uint8_t *data,
                 uint32_t *counter) {
  const sb_float_mode callers = sb_swap_float_mode(SB_IEEE_MODE); /* float16 inputs are rounded */
  for (size_t at = 0; at < tensor->byte_size; at += tensor->element_size) {
    const uint64_t bits = element_bits(tensor, range, scramble(++*counter));
    SB_COPY(data + at, &bits, tensor->element_size);
  }
  sb_swap_float_mode(callers);
}

/* Processors disagree about a NaN's sign and payload, so all count as the plain quiet one. */
static uint64_t canonical(samebits_type type, uint64_t bits) {
  switch (type) {
    case SAMEBITS_FLOAT16: return (bits & 0x7fffu) > 0x7c00u ? 0x7e00u : bits;
    case SAMEBITS_BFLOAT16: return (bits & 0x7fffu) > 0x7f80u ? 0x7fc0u : bits;
    case SAMEBITS_FLOAT32: return (bits & 0x7fffffffu) > 0x7f800000u ? 0x7fc00000u : bits;
    case SAMEBITS_FLOAT64: return bits << 1 > UINT64_C(0x7ff) << 53 ? UINT64_C(0x7ff8) << 48 : bits;
    default: return bits;
  }
}

static void absorb(sb_sha256 *hash, const samebits_tensor *tensor, const uint8_t *data) {
  for (size_t at = 0; at < tensor->byte_size; at += tensor->element_size) {
    SB_LOAD(uint64_t, bits, data + at, tensor->element_size);
    bits = canonical(tensor->type, bits);
    sb_sha256_add(hash, &bits, tensor->element_size);
  }
}

/* Zero if the model does not take the sizes for this round. Null stands for fixed shapes. */
static int set_sizes(SB_UNUSED samebits_instance *instance, const int64_t *symbols,
                     SB_UNUSED int round) {
#if SB_RANGES
  const sb_ranges *ranges = instance->model->ranges;
  if (symbols)
    return sb_set_symbols(instance, symbols + round * ranges->has_fed_back * ranges->symbol_count);
#endif
  return !symbols;
}

static samebits_status test(samebits_instance *instance, const int64_t *symbols,
                            const sb_input_range *ranges, const uint8_t *expected) {
  samebits_status status = samebits_reset(instance);
  if (status != SAMEBITS_OK) return status;
  const samebits_model *model = instance->model;
  const samebits_tensor *outputs = model->tensors + model->input_count;
  uint32_t counter = 0;
  sb_sha256 hash;
  sb_sha256_start(&hash);
  for (int round = 0; round < ROUNDS; ++round) {
    if (!set_sizes(instance, symbols, round)) return SAMEBITS_DIFFERENT_BITS;
    for (const samebits_tensor *x = model->tensors; x < outputs; ++x) {
      sb_input_range range = {0, 0};
      if (ranges) range = ranges[x - model->tensors];
      fill(sb_current(instance, x), range, sb_data_of(instance, x), &counter);
    }
    status = sb_run_model(instance);
    if (status == SAMEBITS_INVALID_INPUT) { /* expected only if no valid inputs were found */
      if (sb_has_stages(model)) instance->run.failure.value = 0;
      sb_sha256_add(&hash, &instance->run.failure.value, sizeof(int64_t));
      continue;
    }
    if (status != SAMEBITS_OK) return status;
    for (const samebits_tensor *y = outputs; y < outputs + model->output_count; ++y) {
      absorb(&hash, sb_current(instance, y), sb_data_of(instance, y));
    }
  }
  uint8_t digest[SB_HASH_SIZE];
  sb_sha256_finish(&hash, digest);
  status = samebits_reset(instance);
  for (int at = 0; at < SB_HASH_SIZE; ++at) {
    if (digest[at] != expected[at]) return SAMEBITS_DIFFERENT_BITS;
  }
  return status;
}

samebits_status samebits_self_test(samebits_instance *instance) {
  if (!instance) return SAMEBITS_NULL_POINTER;
  const samebits_model *model = instance->model;
#if SB_RANGES
  if (model->ranges) {
    samebits_status status = SAMEBITS_OK;
    int64_t before[SB_MAX_SYMBOLS];
    sb_get_symbols(instance, before);
    for (int at = 0; status == SAMEBITS_OK && at < model->ranges->test_count; ++at) {
      const sb_sized_test *sized = &model->ranges->tests[at];
      status = test(instance, sized->symbols, sized->input_ranges, sized->hash);
    }
    /* The state is empty now, so the shapes that suited it before may have to give way. */
    const int given = model->ranges->symbol_count - model->ranges->length_count;
    for (int at = given; at < model->ranges->symbol_count; ++at) before[at] = 0;
    if (!sb_set_symbols(instance, before)) sb_set_symbols(instance, model->ranges->top);
    return status;
  }
#endif
  return test(instance, NULL, model->self_test_ranges, model->self_test_hash);
}
