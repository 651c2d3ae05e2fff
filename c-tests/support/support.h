/* What the harness needs from the helpers, and tests do not. */
#include "../test.h"

enum { SKIPPED = 77 };

/* Like capture, in a new process group that is killed when the child ends or the time is up. */
struct outcome capture_group(void (*body)(void), unsigned seconds);
void note_resident_baseline(void);
