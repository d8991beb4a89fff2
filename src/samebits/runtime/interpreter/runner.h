/* Runs a file as an interpreter does, at whichever shapes it was compiled for. The TensorFlow Lite
 * API and the plug-ins are built on this. A function that returns false has reported why. */
#ifndef SAMEBITS_RUNNER_H
#define SAMEBITS_RUNNER_H

#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#include "origin.h"
#include "report.h"

enum { SB_MAX_RANK = 12 };

static inline int sb_usable_threads(int wanted) {
  return wanted < 1 || !SB_THREADS ? 1 : wanted < SB_MAX_THREADS ? wanted : SB_MAX_THREADS;
}

static inline bool sb_same_shape(samebits_shape a, samebits_shape b) {
  return a.rank == b.rank && (!a.rank || !memcmp(a.sizes, b.sizes, (size_t)a.rank * sizeof(int)));
}

/* Closes the file. */
SB_HIDDEN void sb_hash_file(FILE *file, uint8_t digest[SB_HASH_SIZE]);

typedef struct sb_runner sb_runner;
struct sb_runner {
  samebits_options options;
  sb_reporter errors;
  samebits_instance *instance; /* of the sibling that has the latest shapes */
  samebits_shape *shapes;      /* one for each input, which the owner sets before resizing */
  int *sizes;                  /* room for those that resizing fills in */
  sb_runner *next;             /* in a ring of signatures that share resource variables */
  uint64_t last_run;           /* numbered within the ring. Zero if none came after a reset */
};

/* The caller has set `options` and `errors`, and zeroed the rest. Stop it even if this fails. */
SB_HIDDEN bool sb_runner_start(sb_runner *self, const samebits_model *model);
SB_HIDDEN void sb_runner_stop(sb_runner *self);

/* Puts a runner that has just started into the ring of another. */
SB_HIDDEN void sb_runner_join(sb_runner *self, sb_runner *other);
/* Resets the state of the whole ring. */
SB_HIDDEN bool sb_runner_reset(sb_runner *self);
SB_HIDDEN bool sb_runner_clear_variable_tensors(sb_runner *self);

/* Whether some sibling takes this shape for the input, whatever those of the others. */
SB_HIDDEN bool sb_runner_takes(const sb_runner *self, int input, samebits_shape shape);

/* Moves to the first sibling that takes `shapes`, in which a negative size stands for any that
 * fits. As in TensorFlow Lite, resource variables keep their values. */
SB_HIDDEN bool sb_runner_resize(sb_runner *self);

SB_HIDDEN samebits_status sb_runner_run(sb_runner *self);

#endif
