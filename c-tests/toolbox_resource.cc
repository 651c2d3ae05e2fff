// kerf::pool_resource under the standard containers.
#include "toolbox.h"

#include <map>
#include <string>
#include <vector>

#include "kerf.hpp"

KERF_CASE(containers_take_their_memory_from_the_pool) {
    size_t before = kerf_stats().live;
    {
        kerf::pool_resource resource;
        {
            std::pmr::map<int, std::pmr::string> names(&resource);
            for (int i = 0; i < 10000; i++)
                names[i].assign(100, 'a' + i % 26);
            for (auto &[i, name] : names)
                CHECK(all_bytes_are(name.data(), 100, 'a' + i % 26));
        }
        COMPARE(kerf_stats().live - before, >, MIB);
        resource.release();
        COMPARE(kerf_stats().live - before, <, 100 * KIB);
        COMPARE((uintptr_t)resource.allocate(1, 256) % 256, ==, 0);
        CHECK(resource == resource && resource != kerf::pool_resource());
    }
    COMPARE(kerf_stats().live, ==, before);
}

KERF_CASE(exhaustion_throws) {
    kerf::pool_resource resource;
    try {
        fail("got %p", resource.allocate(size_t(1) << 60));
    } catch (const std::bad_alloc &) {
        CHECK(resource.allocate(8));
    }
}
