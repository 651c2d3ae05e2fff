/* realloc(block, 0), on which the C libraries differ. */
#include "test.h"

CASE(realloc_to_zero_follows_the_c_library) {
    FOR_EACH(size, TIER_SIZES) {
        void *results[] = {realloc(malloc(*size), OPAQUE(0)), reallocarray(malloc(*size), OPAQUE(0), 8)};
#ifdef __GLIBC__
        CHECK(!results[0] && !results[1]);
#else
        CHECK(results[0] && results[1] && results[0] != results[1]);
        free(results[0]);
        free(results[1]);
#endif
    }
}
