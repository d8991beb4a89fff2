/* Finds the OpenCL library. It is never closed, because drivers leave threads running in it. */
#include "opencl.h"

#include <dlfcn.h>
#include <string.h>

static const char *const library_names[] = {
#if defined(__ANDROID__)
    "libOpenCL.so",
    "libOpenCL-pixel.so",
    "libOpenCL-car.so",
#elif defined(__APPLE__)
    "/System/Library/Frameworks/OpenCL.framework/OpenCL",
#else
    "libOpenCL.so.1",
    "libOpenCL.so",
#endif
};

/* ISO C has no cast from an object pointer to a function pointer. */
static int assign(void *function, void *address) {
  memcpy(function, &address, sizeof address);
  return address != NULL;
}

static int load_from(sb_opencl *cl, const char *name) {
  void *library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
  if (!library) return 0;
  /* The libraries of Pixel phones and of cars must be switched on, and hand out functions. */
  void (*enable)(void), *(*pointer_to)(const char *);
  if (assign(&enable, dlsym(library, "enableOpenCL"))) enable();
  assign(&pointer_to, dlsym(library, "loadOpenCLPointer"));
  int complete = 1;
#define FIND(result, name, ...) \
  complete &= assign(&cl->name, pointer_to ? pointer_to("cl" #name) : dlsym(library, "cl" #name));
  SB_OPENCL_FUNCTIONS(FIND)
  return complete;
}

int sb_opencl_load(sb_opencl *cl, const char *path) {
  if (path) return load_from(cl, path);
  for (size_t at = 0; at < sizeof library_names / sizeof *library_names; ++at) {
    if (load_from(cl, library_names[at])) return 1;
  }
  return 0;
}
