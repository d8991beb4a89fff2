/* A launcher that times each step, for `samebits bench`. */
#include "system.h"
#include "threads.h"

typedef struct {
  int64_t *nanoseconds; /* one total for each step */
  sb_pool *pool;        /* may be null */
} sb_timer;

int sb_timed_launch(sb_run *run, const sb_step *step) {
  const sb_timer *timer = run->launcher;
  sb_run inner = *run;
  inner.launcher = timer->pool;
  const int64_t start = sb_nanoseconds();
  if (timer->pool) {
    sb_pool_launch(&inner, step);
  } else {
    sb_run_items(run, step, run->scratch, 0, (sb_index)step->count);
  }
  timer->nanoseconds[step - run->program->steps] += sb_nanoseconds() - start;
  return 0;
}
