/* Binds a program to the sizes of a call. */
#include "binding.h"

/* Returns zero if the slot cannot be computed. */
static int compute(const sb_size_row *row, const int64_t *symbols, const int64_t *slots,
                   int64_t *result) {
  if (row->op == SB_SIZE_CONSTANT || row->op == SB_SIZE_SYMBOL) {
    *result = row->op == SB_SIZE_SYMBOL ? symbols[row->a] : row->a;
    return 1;
  }
  const int64_t a = slots[row->a], b = slots[row->b];
  switch (row->op) {
    case SB_SIZE_ADD: return !__builtin_add_overflow(a, b, result);
    case SB_SIZE_MUL: return !__builtin_mul_overflow(a, b, result);
    case SB_SIZE_DIV: *result = b > 0 ? a / b - (a % b < 0) : 0; return b > 0;
    case SB_SIZE_MIN: *result = a < b ? a : b; return 1;
    case SB_SIZE_MAX: *result = a > b ? a : b; return 1;
    default: *result = a; return a >= 0;
  }
}

size_t sb_bound_size(const sb_sized_program *program) {
  return sizeof(sb_program) + program->ref_count * sizeof(sb_buffer_ref) +
         program->unbound->instruction_count * sizeof(sb_instruction);
}

uint32_t sb_bind(const sb_sized_program *program, const int64_t *symbols, int64_t *slots,
                 sb_program *bound) {
  for (uint32_t at = 0; at < program->row_count; ++at)
    if (!compute(&program->rows[at], symbols, slots, &slots[at])) return at;

  sb_buffer_ref *refs = (sb_buffer_ref *)(bound + 1);
  sb_instruction *instructions = (sb_instruction *)(refs + program->ref_count);
  *bound = *program->unbound;
  for (uint32_t at = 0; at < program->ref_count; ++at) {
    refs[at] = bound->refs[at];
    refs[at].offset += (size_t)slots[program->ref_slots[at]];
  }
  for (uint32_t at = 0; at < bound->instruction_count; ++at) {
    sb_instruction *instruction = &instructions[at];
    *instruction = bound->instructions[at];
    if (!instruction->kernel) continue;
    const int64_t count = slots[program->launch_slots[at].count];
    const int is_parallel = slots[program->launch_slots[at].is_parallel] != 0;
    instruction->kind = count <= 0 ? SB_JUMP : is_parallel ? SB_PARALLEL : SB_SERIAL;
    instruction->count = count <= 0 ? at + 1 : (uint32_t)count;
  }
  bound->refs = refs;
  bound->instructions = instructions;
  return program->row_count;
}
