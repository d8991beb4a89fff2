#include "report.h"

#include <stdio.h>
#include <stdlib.h>

enum { LOG_INFO = 4, LOG_ERROR = 6 }; /* as Android numbers them */

#if defined(__ANDROID__)
int __android_log_vprint(int priority, const char *tag, const char *format, va_list arguments);

static void write_log(int priority, const char *format, va_list arguments) {
  __android_log_vprint(priority, "samebits", format, arguments);
}
#else
static void write_log(int priority, const char *format, va_list arguments) {
  fputs(priority == LOG_INFO ? "INFO: samebits: " : "samebits: ", stderr);
  vfprintf(stderr, format, arguments);
  fputs("\n", stderr);
}
#endif

static void keep_message(void *text, const char *format, va_list arguments) {
  vsnprintf(text, SB_MESSAGE_SIZE, format, arguments);
}

sb_reporter sb_reporter_into(char *text) { return (sb_reporter){keep_message, text}; }

bool sb_report(sb_reporter to, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  if (to.function) {
    to.function(to.user_data, format, arguments);
  } else {
    write_log(LOG_ERROR, format, arguments);
  }
  va_end(arguments);
  return false;
}

bool sb_report_status(sb_reporter to, samebits_status status) {
  return sb_report(to, "%s", samebits_status_text(status));
}

bool sb_report_unknown_model(sb_reporter to) {
  return sb_report(to,
                   "this model was not compiled into the library, which holds %s%s. "
                   "Run `samebits compile` on it, and use that library.",
                   sb_models[0].name, sb_model_count > 1 ? " and others" : "");
}

void sb_inform(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  write_log(LOG_INFO, format, arguments);
  va_end(arguments);
}

void *sb_allocate(sb_reporter errors, size_t count, size_t size) {
  void *memory = calloc(count ? count : 1, size);
  if (!memory) sb_report_status(errors, SAMEBITS_OUT_OF_MEMORY);
  return memory;
}
