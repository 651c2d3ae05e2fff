/* Output and failure, without stdio's streams, which allocate and lock. */
#include "support.h"

#include <fnmatch.h>
#include <regex.h>
#include <stdarg.h>

static char current_context[200];

static void write_line(const char *format, va_list arguments) {
    char line[1500];
    vsnprintf(line, sizeof line - 1, format, arguments);
    strcat(line, "\n");
    if (write(STDERR_FILENO, line, strlen(line)) < 0)
        _exit(1);
}

void say(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    write_line(format, arguments);
    va_end(arguments);
}

void context(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(current_context, sizeof current_context, format, arguments);
    va_end(arguments);
}

void fail(const char *format, ...) {
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, NULL);
    va_list arguments;
    va_start(arguments, format);
    write_line(format, arguments);
    va_end(arguments);
    if (*current_context)
        say("with %s", current_context);
    _exit(1);
}

void skip(const char *reason) {
    say("%s", reason);
    _exit(SKIPPED);
}

#ifdef FNM_EXTMATCH
static bool matches(const char *text, const char *pattern) {
    return fnmatch(pattern, text, FNM_EXTMATCH) == 0;
}
#else
/* musl has no extended patterns, so this makes a regular expression of it. */
static bool matches(const char *text, const char *pattern) {
    char expression[8192] = "^", *out = expression + 1, repeats[16], *depth = repeats;
    for (; *pattern; pattern++) {
        if (strchr("?*+@", *pattern) && pattern[1] == '(') {
            *depth++ = *pattern++;
            *out++ = '(';
        } else if (*pattern == ')' && depth > repeats) {
            out += sprintf(out, ")%.*s", depth[-1] != '@', depth - 1);
            depth--;
        } else if (*pattern == '[') {
            int length = strcspn(pattern, "]");
            out += sprintf(out, "[%c%.*s", pattern[1] == '!' ? '^' : pattern[1], length - 1, pattern + 2);
            pattern += length;
        } else if (strchr("*?", *pattern)) {
            out = stpcpy(out, *pattern == '*' ? ".*" : ".");
        } else {
            pattern += *pattern == '\\';
            if (strchr(depth > repeats ? ".+*?(){}[^$\\" : ".+*?(){}[^$\\|", *pattern))
                *out++ = '\\';
            *out++ = *pattern;
        }
    }
    strcpy(out, "$");
    regex_t compiled;
    CHECK(regcomp(&compiled, expression, REG_EXTENDED | REG_NOSUB) == 0);
    bool is_match = regexec(&compiled, text, 0, NULL, 0) == 0;
    regfree(&compiled);
    return is_match;
}
#endif

void check_matches(const char *text, const char *pattern) {
    if (!matches(text, pattern))
        fail("expected: %s\nprinted:  %s", *pattern ? pattern : "nothing", text);
}
