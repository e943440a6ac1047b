// Sharing work among OpenMP's threads, which are also torch's.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "simd.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace ISA {

constexpr int MAX_THREADS = 256;
inline int thread_count = 1;

INLINE int thread_index() {
#ifdef _OPENMP
    return omp_get_thread_num();
#else
    return 0;
#endif
}

// Each thread works through a run of its own, so that it reads memory in one stream, and then helps the others,
// because cores are noisy. Results never depend on who did a task.
class Tasks {
    struct alignas(64) Run {
        int next, end;
    };
    Run runs[MAX_THREADS];
    const int count = thread_count;

  public:
    explicit Tasks(int64_t tasks) {
        for (int t = 0; t < count; t++) runs[t] = {int(tasks * t / count), int(tasks * (t + 1) / count)};
    }

    template <class Work>
    INLINE void each(Work work) {
        for (int t = 0, own = thread_index(); t < count; t++) {
            Run& run = runs[(own + t) % count];
            std::atomic_ref<int> next(run.next);
            while (next.load(std::memory_order_relaxed) < run.end)
                if (int task = next.fetch_add(1, std::memory_order_relaxed); task < run.end) work(task);
        }
    }
};

// Aligned memory that a thread keeps between calls.
class Scratch {
    struct alignas(64) Line {
        char bytes[64];
    };
    std::unique_ptr<Line[]> lines;
    int64_t size = 0;

  public:
    template <class T>
    T* take(int64_t count) {
        if (int64_t needed = ceil_div(count * sizeof(T), sizeof(Line)); needed > size) {
            size = needed + needed / 2;
            lines.reset(new Line[size]);
        }
        return reinterpret_cast<T*>(lines.get());
    }
};

}  // namespace ISA
