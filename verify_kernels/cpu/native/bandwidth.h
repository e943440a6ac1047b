// Only reads memory, in the quickest way that we know, to measure the bandwidth.
#pragma once

#include "threads.h"
#include "tiles.h"

namespace ISA {

inline void read_memory(const char* memory, int64_t bytes) {
    constexpr int TASK_BYTES = 1 << 16, AHEAD_BYTES = 1024;
    int64_t gap = bytes / STREAMS / 64 * 64;
    in_parallel(ceil_div(gap, TASK_BYTES), [&](int64_t task) {
        const char* start = memory + task * TASK_BYTES;
        Prefetch ahead(start + AHEAD_BYTES, gap, 2 * gap, 64, 1);
        for (int64_t at = 0; at < std::min<int64_t>(TASK_BYTES, gap - task * TASK_BYTES); at += 64, ahead.next())
            UNROLL for (int s = 0; s < STREAMS; s++) static_cast<const volatile char*>(start)[s * gap + at];
    });
}

}  // namespace ISA
