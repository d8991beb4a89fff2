/* Chooses among each kernel's candidates by timing them. They should all store the same bytes, but a
 * driver may miscompile one, so a faster candidate is taken only once it has shown that it does.
 *
 * Instructions that have the same kernel share a choice, which is made for the first of them. */
#include "system.h"

#include <stdlib.h>

#include "gpu_launch.h"

enum {
  USUAL_MILLISECONDS = 3000,
  ROUNDS = 5,
  NEGLIGIBLE_NANOSECONDS = 100000, /* in a run, for all the instructions of a kernel */
  MARGIN_PERCENT = 10,             /* a smaller gain may be noise */
  PIECE = 1 << 20                  /* bytes that are copied at a time */
};

typedef struct {
  uint32_t instruction; /* the first that has the kernel */
  uint32_t uses;
  int64_t time; /* of all those, or zero if it is not worth tuning further */
} contest;

typedef struct {
  sb_gpu_kernels *kernels;
  const char *cache_directory;
  uint8_t *choices;  /* these two are indexed by a kernel's first candidate */
  contest *contests;
  int64_t deadline;
} tuner;

static int is_on_device(const sb_gpu_kernels *kernels, uint32_t at) {
  return kernels->plan->on_device[at] && sb_gpu_is_kernel(kernels->program, at);
}

/* A CPU's caches already do the work of local memory. On anything else, groups of one item would
 * take so long that the driver might reset the device. */
static int suits(const sb_gpu_device *device, const sb_gpu_candidate *candidate) {
  return device->is_cpu ? !candidate->group_bytes : candidate->group_size != 1;
}

static void take_defaults(tuner *self, int forced) {
  const sb_gpu_program *program = self->kernels->program;
  for (uint32_t at = 0; at < program->cpu->instruction_count; ++at) {
    const sb_gpu_instruction *own = &program->instructions[at];
    const sb_gpu_candidate *candidates = &program->candidates[own->first_candidate];
    if (!own->candidate_count) continue;
    uint32_t choice = 0;
    while (choice + 1 < own->candidate_count && !suits(self->kernels->device, &candidates[choice]))
      ++choice;
    if (forced != SB_GPU_USUAL) choice = (uint32_t)forced % own->candidate_count;
    self->choices[own->first_candidate] = (uint8_t)choice;
  }
}

/* Gives each instruction its kernel's choice, or failing that the next that the device can run. */
static int load_choices(tuner *self, sb_gpu_error *error) {
  sb_gpu_kernels *kernels = self->kernels;
  for (uint32_t at = 0; at < kernels->program->cpu->instruction_count; ++at) {
    if (!is_on_device(kernels, at)) continue;
    const sb_gpu_instruction *own = &kernels->program->instructions[at];
    const uint32_t first = own->first_candidate, count = own->candidate_count;
    sb_gpu_launch *launch = &kernels->launches[at];
    uint32_t choice = self->choices[first] % count, tries = 0;
    if (launch->kernel && launch->candidate == first + choice) continue;
    sb_gpu_unload(kernels, launch);
    while (!sb_gpu_load(kernels, at, first + choice, self->cache_directory, launch, error)) {
      /* The program's own source is needed whatever is chosen. */
      if (++tries == count || !kernels->program->candidates[first + choice].source) return 0;
      choice = (choice + 1) % count;
    }
    self->choices[first] = (uint8_t)choice;
  }
  return 1;
}

/* What new memory holds is unknown, and might be slow denormals or a mask that hides every key. */
static int clear_memory(const sb_gpu_kernels *kernels) {
  const sb_gpu_program *program = kernels->program;
  const uint32_t regions = SB_FIRST_TENSOR + program->input_count + program->output_count;
  uint8_t *zeros = calloc(PIECE, 1);
  int32_t code = zeros ? 0 : CL_OUT_OF_HOST_MEMORY;
  for (uint32_t region = 0; region < regions; ++region) {
    const size_t size = region == SB_WEIGHTS ? 0 : program->region_sizes[region];
    for (size_t at = 0; !code && at < size; at += PIECE) {
      const size_t piece = size - at < PIECE ? size - at : PIECE;
      code = kernels->device->cl.EnqueueWriteBuffer(kernels->queue, kernels->buffers[region], 1, at,
                                                    piece, zeros, 0, NULL, NULL);
    }
  }
  free(zeros);
  return !code;
}

/* Runs the launch, and lowers `least` to its time. Other work can only make that longer. */
static int sample(const tuner *self, const sb_gpu_launch *launch, int64_t *least) {
  int64_t time = 0;
  if (sb_gpu_enqueue(self->kernels, launch, &time)) return 0;
  if (time < *least) *least = time;
  return 1;
}

static int has_time(const tuner *self) { return sb_nanoseconds() < self->deadline; }

/* The two take turns, so that a change of clock speed affects both. The second run is always made,
 * since a driver may finish its build in the first. */
static int is_faster(const tuner *self, const sb_gpu_launch *rival, const sb_gpu_launch *holder) {
  int64_t rivals = INT64_MAX, holders = INT64_MAX;
  for (int round = 0; round < ROUNDS; ++round) {
    if (round >= 2 && (rivals / 2 > holders || !has_time(self))) break;
    if (!sample(self, rival, &rivals) || !sample(self, holder, &holders)) return 0;
  }
  return rivals < holders - holders / 100 * MARGIN_PERCENT;
}

/* Writes the same test data each time. The high byte of every 16 bits is the top of a number of
 * moderate size in each float type. Any bytes are safe, since a kernel clamps its indices. */
static int fill_tensor(const sb_gpu_kernels *kernels, const sb_gpu_tensor *tensor, uint32_t seed,
                       uint8_t *piece) {
  for (size_t at = 0; at < tensor->size; at += PIECE) {
    const size_t size = tensor->size - at < PIECE ? tensor->size - at : PIECE;
    for (size_t n = 0; n < size; ++n) {
      seed = seed * 1664525u + 1013904223u;
      piece[n] = (uint8_t)(n % 2 ? (seed >> 24 & 0x83) | 0x3c : seed >> 24);
    }
    if (kernels->device->cl.EnqueueWriteBuffer(kernels->queue, kernels->buffers[tensor->region], 1,
                                               tensor->offset + at, size, piece, 0, NULL, NULL))
      return 0;
  }
  return 1;
}

/* Adds the tensor's bytes to an FNV-1a hash. */
static int hash_tensor(const sb_gpu_kernels *kernels, const sb_gpu_tensor *tensor, uint8_t *piece,
                       uint64_t *hash) {
  for (size_t at = 0; at < tensor->size; at += PIECE) {
    const size_t size = tensor->size - at < PIECE ? tensor->size - at : PIECE;
    if (kernels->device->cl.EnqueueReadBuffer(kernels->queue, kernels->buffers[tensor->region], 1,
                                              tensor->offset + at, size, piece, 0, NULL, NULL))
      return 0;
    for (size_t n = 0; n < size; ++n) *hash = (*hash ^ piece[n]) * 0x100000001b3u;
  }
  return 1;
}

/* Runs the launch on test data, and hashes what it stores. */
static int hash_results(const sb_gpu_kernels *kernels, uint32_t at, const sb_gpu_launch *launch,
                        uint64_t *hash) {
  const sb_gpu_program *program = kernels->program;
  const sb_gpu_instruction *own = &program->instructions[at];
  const sb_gpu_operand *operands = &program->operands[own->first_operand];
  uint8_t *piece = malloc(PIECE);
  int succeeded = piece != NULL;
  for (uint32_t n = 0; succeeded && n < own->operand_count; ++n) {
    const sb_gpu_tensor *tensor = &program->tensors[operands[n].tensor];
    if (tensor->region != SB_WEIGHTS) succeeded = fill_tensor(kernels, tensor, n, piece);
  }
  succeeded = succeeded && !sb_gpu_enqueue(kernels, launch, NULL);
  *hash = 0xcbf29ce484222325u;
  for (uint32_t n = 0; succeeded && n < own->operand_count; ++n) {
    if (operands[n].is_written)
      succeeded = hash_tensor(kernels, &program->tensors[operands[n].tensor], piece, hash);
  }
  free(piece);
  return succeeded;
}

static int stores_the_same(const sb_gpu_kernels *kernels, uint32_t at, const sb_gpu_launch *rival,
                           const sb_gpu_launch *holder) {
  uint64_t rivals, holders;
  return hash_results(kernels, at, rival, &rivals) && hash_results(kernels, at, holder, &holders) &&
         rivals == holders;
}

static void hold_contest(tuner *self, uint32_t at) {
  sb_gpu_kernels *kernels = self->kernels;
  const sb_gpu_candidate *candidates = kernels->program->candidates;
  const sb_gpu_instruction *own = &kernels->program->instructions[at];
  sb_gpu_launch *holder = &kernels->launches[at];
  const uint32_t usual = holder->candidate, end = own->first_candidate + own->candidate_count;
  for (uint32_t next = usual + 1; next < end && has_time(self); ++next) {
    if (!suits(kernels->device, &candidates[next])) continue;
    sb_gpu_launch rival;
    sb_gpu_error ignored;
    if (!sb_gpu_load(kernels, at, next, NULL, &rival, &ignored)) continue;
    if (is_faster(self, &rival, holder) && stores_the_same(kernels, at, &rival, holder)) {
      const sb_gpu_launch loser = *holder;
      *holder = rival;
      rival = loser;
    }
    sb_gpu_unload(kernels, &rival);
  }
  const uint32_t best = holder->candidate;
  self->choices[own->first_candidate] = (uint8_t)(best - own->first_candidate);
  if (best != usual) {
    sb_gpu_keep_binary(kernels->device, kernels->plan->capabilities, candidates[best].source,
                       kernels->built[best], self->cache_directory);
  }
}

/* Times the defaults, which costs less than two runs of the program. Gives how many it timed. */
static uint32_t weigh_contests(tuner *self) {
  const sb_gpu_kernels *kernels = self->kernels;
  const sb_gpu_program *program = kernels->program;
  uint32_t count = 0;
  for (uint32_t at = 0; at < program->cpu->instruction_count; ++at) {
    if (!is_on_device(kernels, at) || program->instructions[at].candidate_count < 2) continue;
    contest *own = &self->contests[program->instructions[at].first_candidate];
    if (own->uses++) continue;
    own->instruction = at;
    ++count;
  }
  if (!count || !clear_memory(kernels)) return 0;
  for (contest *own = self->contests; own < self->contests + program->candidate_count; ++own) {
    const sb_gpu_launch *launch = &kernels->launches[own->instruction];
    int64_t least = INT64_MAX;
    if (own->uses && sample(self, launch, &least) && sample(self, launch, &least))
      own->time = least * own->uses;
  }
  return count;
}

/* The kernels that take the most time come first, so the deadline cuts off those that matter least. */
static void tune(tuner *self, int milliseconds) {
  const uint32_t count = self->kernels->program->candidate_count;
  uint32_t left = weigh_contests(self);
  self->deadline = sb_nanoseconds() + (int64_t)milliseconds * 1000000;
  for (; left && has_time(self); --left) {
    contest *slowest = self->contests;
    for (contest *own = slowest; own < self->contests + count; ++own) {
      if (own->time > slowest->time) slowest = own;
    }
    if (slowest->time < NEGLIGIBLE_NANOSECONDS) return;
    slowest->time = 0;
    hold_contest(self, slowest->instruction);
  }
}

static int choose(tuner *self, int milliseconds, int forced, sb_gpu_error *error) {
  const sb_gpu_device *device = self->kernels->device;
  const sb_gpu_program *program = self->kernels->program;
  const char *directory = self->cache_directory;
  take_defaults(self, forced);
  if (forced != SB_GPU_USUAL || sb_gpu_recall_choices(device, program, self->choices, directory))
    return load_choices(self, error);
  if (!load_choices(self, error)) return 0;
  /* Keeping the defaults shows whether choices can be kept, and ends the tuning if it crashes. */
  sb_gpu_keep_choices(device, program, self->choices, directory);
  if (!milliseconds || !sb_gpu_recall_choices(device, program, self->choices, directory)) return 1;
  tune(self, milliseconds == SB_GPU_USUAL ? USUAL_MILLISECONDS : milliseconds);
  sb_gpu_keep_choices(device, program, self->choices, directory);
  return load_choices(self, error);
}

int sb_gpu_choose(sb_gpu_kernels *kernels, const char *cache_directory, int milliseconds,
                  int forced, sb_gpu_error *error) {
  const size_t count = kernels->program->candidate_count + 1;
  tuner self = {kernels, cache_directory, calloc(count, 1), calloc(count, sizeof(contest)), 0};
  kernels->built = calloc(count, sizeof *kernels->built);
  kernels->launches = calloc(kernels->program->cpu->instruction_count, sizeof *kernels->launches);
  const int is_ready = self.choices && self.contests && kernels->built && kernels->launches
                           ? choose(&self, milliseconds, forced, error)
                           : sb_gpu_check(error, CL_OUT_OF_HOST_MEMORY, "preparing the kernels");
  free(self.choices);
  free(self.contests);
  return is_ready;
}
