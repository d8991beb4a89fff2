/* An OpenCL library that passes calls on to the system's, with faults. Like a Pixel phone's, it
 * hands out its functions through loadOpenCLPointer.
 *
 * PRELUDE goes before every program, OPTIONS after its build options, and EXTENSION among the
 * device's. `countdown` makes one later call fail, and `live` counts unreleased objects.
 *
 * With GROUP_BYTES it is a GPU with that much local memory. By its clock a kernel takes 1 ms, or half
 * that in work groups of FASTEST items, and `timed` counts the kernels that were timed. With
 * SKIPS, a kernel in groups of that many items leaves out its last group. */
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include "opencl.h"

int countdown, live, timed;
static size_t group_size; /* of the latest kernel */
static void *system_library;

typedef intptr_t word; /* every argument is passed like one, on the 64-bit systems that we test */
typedef word function(word, word, word, word, word, word, word, word, word);

void enableOpenCL(void) { system_library = dlopen("libOpenCL.so.1", RTLD_NOW); }

/* Which argument of a function that creates something receives its error code. */
static int code_position(const char *name) {
  if (!strcmp(name, "clCreateKernel")) return 2;
  if (!strcmp(name, "clCreateCommandQueue")) return 3;
  if (!strcmp(name, "clCreateContext")) return 5;
  return strcmp(name, "clCreateProgramWithBinary") ? 4 : 6;
}

static word forward(const char *name, word *x) {
  const int creates = !strncmp(name, "clCreate", 8), releases = !strncmp(name, "clRelease", 9);
  if (!releases && countdown && !--countdown) {
    if (!creates) return CL_OUT_OF_RESOURCES;
    if (x[code_position(name)]) *(int32_t *)x[code_position(name)] = CL_OUT_OF_RESOURCES;
    return 0;
  }
  char options[512];
  size_t items;
  const char *pieces[1024] = {PRELUDE};
  if (!strcmp(name, "clBuildProgram")) {
    snprintf(options, sizeof options, "%s %s", (const char *)x[3], OPTIONS);
    x[3] = (word)options;
  } else if (!strcmp(name, "clCreateProgramWithSource")) {
    memcpy(pieces + 1, (void *)x[2], (uint32_t)x[1] * sizeof *pieces);
    x[1] = (uint32_t)x[1] + 1;
    x[2] = (word)pieces;
  } else if (!strcmp(name, "clGetDeviceInfo") && (uint32_t)x[1] == CL_DEVICE_EXTENSIONS &&
             *EXTENSION) {
    if (x[3]) strcpy((char *)x[3], EXTENSION);
    if (x[4]) *(size_t *)x[4] = sizeof EXTENSION;
    return 0;
  } else if (GROUP_BYTES && !strcmp(name, "clGetDeviceIDs") && x[1] == CL_DEVICE_TYPE_GPU) {
    x[1] = CL_DEVICE_TYPE_CPU;
  } else if (GROUP_BYTES && !strcmp(name, "clGetDeviceInfo") &&
             (uint32_t)x[1] == CL_DEVICE_LOCAL_MEM_SIZE) {
    *(uint64_t *)x[3] = GROUP_BYTES;
    return 0;
  } else if (!strcmp(name, "clEnqueueNDRangeKernel") && x[5]) {
    group_size = *(size_t *)x[5];
    items = *(size_t *)x[4] - (group_size == SKIPS ? group_size : 0);
    x[4] = (word)&items;
  } else if (GROUP_BYTES && !strcmp(name, "clGetEventProfilingInfo")) {
    const int is_end = (uint32_t)x[1] == CL_PROFILING_COMMAND_END;
    *(uint64_t *)x[3] = is_end * (group_size == FASTEST ? 500000 : 1000000);
    timed += is_end;
    return 0;
  }
  function *real = (function *)dlsym(system_library, name);
  const word result = real(x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7], x[8]);
  live += (creates && result) - releases + (!strcmp(name, "clEnqueueNDRangeKernel") && x[8]);
  return result;
}

#define DEFINE(result, name, ...)                                                            \
  static word name(word a, word b, word c, word d, word e, word f, word g, word h, word i) { \
    return forward("cl" #name, (word[]){a, b, c, d, e, f, g, h, i});                         \
  }
SB_OPENCL_FUNCTIONS(DEFINE)

void *loadOpenCLPointer(const char *wanted) {
#define OFFER(result, name, ...) \
  if (!strcmp(wanted, "cl" #name)) return (void *)name;
  SB_OPENCL_FUNCTIONS(OFFER)
  return NULL;
}
