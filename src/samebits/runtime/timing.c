/* A launcher that times each kernel, for `samebits bench`. */
#include "system.h"
#include "threads.h"

typedef struct {
  int64_t *nanoseconds; /* one total for each instruction */
  sb_pool *pool;        /* may be null */
} sb_timer;

int sb_timed_launch(sb_run *run, const sb_instruction *instruction) {
  const sb_timer *timer = run->launcher;
  sb_run inner = *run;
  inner.launcher = timer->pool;
  const int64_t start = sb_nanoseconds();
  if (timer->pool) {
    sb_pool_launch(&inner, instruction);
  } else {
    sb_run_items(run, instruction, run->scratch, 0, (sb_index)instruction->count);
  }
  timer->nanoseconds[instruction - run->program->instructions] += sb_nanoseconds() - start;
  return 0;
}
