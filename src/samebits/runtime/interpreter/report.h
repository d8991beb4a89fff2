/* Messages for the app: errors, and notices about what it would not expect. */
#ifndef SAMEBITS_REPORT_H
#define SAMEBITS_REPORT_H

#include <stdarg.h>
#include <stdbool.h>

#include "model.h"

enum { SB_MESSAGE_SIZE = 1024 };

/* Without a function, messages go to standard error, or to Android's log. */
typedef struct {
  void (*function)(void *user_data, const char *format, va_list arguments);
  void *user_data;
} sb_reporter;

/* A reporter that keeps the latest message in `text`, which has SB_MESSAGE_SIZE bytes. */
SB_HIDDEN sb_reporter sb_reporter_into(char *text);

/* These return false, for the caller to pass on. */
SB_HIDDEN bool sb_report(sb_reporter to, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
SB_HIDDEN bool sb_report_status(sb_reporter to, samebits_status status);
SB_HIDDEN bool sb_report_unknown_model(sb_reporter to);

/* Writes a notice to standard error, or to Android's log. */
SB_HIDDEN void sb_inform(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Zeroed memory, even for no elements. If there is none, it reports that and returns null. */
SB_HIDDEN void *sb_allocate(sb_reporter errors, size_t count, size_t size);

#endif
