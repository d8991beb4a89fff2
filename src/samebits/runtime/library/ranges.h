/* The tables of a model whose sizes vary, with its inputs or its data. models.c defines them. */
#ifndef SAMEBITS_RANGES_H
#define SAMEBITS_RANGES_H

#include "binding.h"
#include "model.h"

/* An axis of an input. If its size is fixed, `symbol` is negative. */
typedef struct {
  int symbol, low, high;
  const char *range_rule; /* for a size outside these */
  const char *equal_rule; /* for one that differs from an earlier axis with the symbol */
} sb_axis;

/* The program for the sizes that pass its guards. */
typedef struct {
  const sb_sized_program *program;
  const uint32_t *output_slots; /* of each axis of each output, then of each length after a run */
} sb_piece;

/* The offsets are in the instance's memory. */
struct sb_pieces {
  const sb_piece *pieces;
  int count;
  size_t tensors_offset, shapes_offset, lengths_offset, slots_offset, program_offset;
};

typedef struct {
  const int64_t *symbols; /* with a state that is fed back: those of each run in turn */
  const sb_input_range *input_ranges;
  uint8_t hash[SB_HASH_SIZE];
} sb_sized_test;

struct sb_ranges {
  const sb_axis *axes;          /* of each input in turn */
  const int *smallest;          /* likewise */
  const int64_t *top, *initial; /* the symbols' highest values, and those in the model's file */
  const sb_sized_test *tests;
  int test_count;
  sb_check misfit; /* for sizes that no piece takes */
  int symbol_count, has_fed_back;
  int length_count; /* the last symbols are the lengths of the states that grow */
  uint32_t pinned;  /* a bit for each other symbol that is a size of the state */
};

/* The size of axis `at` of a tensor, or else its element `at`, an int32 or an int64. */
typedef struct {
  int tensor, at, is_element;
} sb_size_source;

/* Part of a model whose data decides a size. Its outputs are padded. The last of them has two
 * int32 for each of the others: the axis to cut, or else -1, and the count to cut it to. */
struct sb_stage {
  const int *tensors;            /* among the model's: its inputs, then its outputs */
  const sb_size_source *symbols; /* where to find each */
  int input_count, tensor_count, symbol_count;
  sb_check misfit; /* for sizes that no piece takes */
};

enum { SB_MAX_SYMBOLS = 32 };

/* How much of each growing state is in use: now, and after a run of the program that is bound. */
typedef struct {
  int held[SB_MAX_SYMBOLS], next[SB_MAX_SYMBOLS];
  int has_run;  /* since the last reset */
  int is_stale; /* the program was bound for other lengths */
} sb_lengths;

/* A pointer into the instance's memory. */
#define SB_AT(type, instance, offset) ((type *)(void *)((uint8_t *)(instance) + (offset)))

/* Makes the first piece that takes these values the instance's program. Null if there is none. */
SB_HIDDEN const sb_piece *sb_bind_piece(samebits_instance *instance, const sb_pieces *own,
                                        const int64_t *symbols);

/* Zero if no piece takes these values of the symbols. Nothing has changed then. */
SB_HIDDEN int sb_set_symbols(samebits_instance *instance, const int64_t *symbols);
SB_HIDDEN void sb_get_symbols(const samebits_instance *instance, int64_t *symbols);

/* For a model with `has_fed_back`. A run first binds the program to the lengths, if it must. */
SB_HIDDEN samebits_status sb_run_fed_back(samebits_instance *instance);
SB_HIDDEN void sb_reset_lengths(samebits_instance *instance);

/* Gives each tensor its top shape. */
SB_HIDDEN void sb_start_stages(samebits_instance *instance);
SB_HIDDEN samebits_status sb_run_stages(samebits_instance *instance);

#endif
