/* Walks a program's steps. */
#include "float_mode.h"
#include "program.h"

static int holds(sb_run *run, const sb_step *step) {
  const sb_place *place = &run->program->places[step->first_place];
  sb_verdict verdict;
  __builtin_memcpy(&verdict, run->spaces[place->space] + place->offset, sizeof verdict);
  if (verdict.holds) return 1;
  run->failure.check = &run->program->checks[step->count];
  run->failure.value = (int64_t)((uint64_t)verdict.high_word << 32 | verdict.low_word);
  return 0;
}

static sb_progress walk(sb_run *run, uint32_t max_jumps) {
  const sb_program *program = run->program;
  uint32_t jumps = 0;
  run->failure.check = NULL;
  while (run->next_step < program->step_count) {
    const sb_step *step = &program->steps[run->next_step++];
    if (__atomic_load_n(&run->cancel, __ATOMIC_RELAXED)) return SB_CANCELLED;
    if (step->kind == SB_JUMP_UNLESS) {
      const sb_place *condition = &program->places[step->first_place];
      if (!run->spaces[condition->space][condition->offset]) run->next_step = step->count;
    } else if (step->kind == SB_JUMP) {
      const int backwards = step->count < run->next_step;
      run->next_step = step->count;
      if (backwards && max_jumps && ++jumps == max_jumps) return SB_PAUSED;
    } else if (step->kind == SB_ASSERT) {
      if (!holds(run, step)) return SB_CHECK_FAILED;
    } else if (!run->launch) {
      sb_run_items(run, step, run->scratch, 0, (sb_index)step->count);
    } else if (run->launch(run, step)) {
      return SB_LAUNCH_FAILED;
    }
  }
  return SB_FINISHED;
}

sb_progress sb_execute(sb_run *run, uint32_t max_jumps) {
  const sb_float_mode callers = sb_swap_float_mode(SB_IEEE_MODE);
  const sb_progress progress = walk(run, max_jumps);
  sb_swap_float_mode(callers);
  if (progress != SB_PAUSED) run->next_step = 0;
  return progress;
}
