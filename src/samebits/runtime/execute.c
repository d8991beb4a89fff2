/* Walks a program's instructions. */
#include "float_mode.h"
#include "program.h"

static int holds(sb_run *run, const sb_instruction *instruction) {
  const sb_buffer_ref *ref = &run->program->refs[instruction->first_ref];
  sb_verdict verdict;
  __builtin_memcpy(&verdict, run->regions[ref->region] + ref->offset, sizeof verdict);
  if (verdict.holds) return 1;
  run->failure.check = &run->program->checks[instruction->count];
  run->failure.value = (int64_t)((uint64_t)verdict.high_word << 32 | verdict.low_word);
  return 0;
}

static sb_progress walk(sb_run *run, uint32_t max_jumps) {
  const sb_program *program = run->program;
  uint32_t jumps = 0;
  run->failure.check = NULL;
  while (run->next_instruction < program->instruction_count) {
    const sb_instruction *instruction = &program->instructions[run->next_instruction++];
    if (__atomic_load_n(&run->cancel, __ATOMIC_RELAXED)) return SB_CANCELLED;
    if (instruction->kind == SB_JUMP_UNLESS) {
      const sb_buffer_ref *condition = &program->refs[instruction->first_ref];
      if (!run->regions[condition->region][condition->offset])
        run->next_instruction = instruction->count;
    } else if (instruction->kind == SB_JUMP) {
      const int backwards = instruction->count < run->next_instruction;
      run->next_instruction = instruction->count;
      if (backwards && max_jumps && ++jumps == max_jumps) return SB_PAUSED;
    } else if (instruction->kind == SB_ASSERT) {
      if (!holds(run, instruction)) return SB_CHECK_FAILED;
    } else if (!run->launch) {
      sb_run_items(run, instruction, run->scratch, 0, (sb_index)instruction->count);
    } else if (run->launch(run, instruction)) {
      return SB_LAUNCH_FAILED;
    }
  }
  return SB_FINISHED;
}

sb_progress sb_execute(sb_run *run, uint32_t max_jumps) {
  const sb_float_mode callers = sb_swap_float_mode(SB_IEEE_MODE);
  const sb_progress progress = walk(run, max_jumps);
  sb_swap_float_mode(callers);
  if (progress != SB_PAUSED) run->next_instruction = 0;
  return progress;
}
