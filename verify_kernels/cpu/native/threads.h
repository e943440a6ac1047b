// Sharing work among threads.
#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "tiles.h"

namespace ISA {

// A step shares out hundreds of jobs, on cores that other processes also want. So a job waits for its tasks and never
// for a thread: at OpenMP's barriers, one thread without a core would cost every job a time slice.
//
// Each thread works through a run of its own, so that it reads memory in one stream, and then helps the others.
// Results never depend on who did a task.
class Team {
    static constexpr int MAX_THREADS = 256;
    static constexpr auto AWAKE = std::chrono::microseconds(200);  // after a job; then the front end may have the core

    static constexpr int MOST_AHEAD = 256 << 10;  // bytes of each stream

    struct alignas(8) Range {
        int next, end;
    };
    struct alignas(64) Run {
        std::atomic<Range> range;
    };
    Run runs[MAX_THREADS];
    alignas(64) std::atomic<int> unfinished;
    alignas(64) std::atomic<unsigned> jobs;
    std::atomic<int> size = 1;
    void (*call)(const void*, int);  // only for a thread that holds a task, since the job then cannot end
    const void* work;
    std::atomic<const char*> upcoming;
    std::atomic<int64_t> upcoming_stream_bytes;
    alignas(64) std::mutex one_job;
    int started = 1;

  public:
    static Team& get() {
        static Team& team = *new Team();  // never destroyed, since its threads last as long as the process
        return team;
    }

    int threads() const { return size; }

    void resize(int threads) {
        std::lock_guard lock(one_job);
        size = std::clamp(threads, 1, MAX_THREADS);
        for (; started < size; started++) std::thread(&Team::serve, this, started).detach();
    }

    // Between products, one thread does the small steps and nothing would stream. So threads that wait start on their
    // runs of these weights, which lie in STREAMS equal arrays. It is only a hint, and a stale one does no harm.
    void read_ahead(const void* weights, int64_t bytes) {
        upcoming_stream_bytes.store(bytes / STREAMS, std::memory_order_relaxed);
        upcoming.store(static_cast<const char*>(weights), std::memory_order_relaxed);
    }

    template <class Work>
    void share(int tasks, const Work& job) {
        std::lock_guard lock(one_job);
        call = [](const void* work, int task) { (*static_cast<const Work*>(work))(task); }, work = &job;
        unfinished.store(tasks, std::memory_order_relaxed);
        for (int64_t t = 0, n = size; t < n; t++)
            runs[t].range.store({int(tasks * t / n), int(tasks * (t + 1) / n)}, std::memory_order_release);
        jobs++;
        jobs.notify_all();
        help(0);
        for (int turn = 0; unfinished.load(std::memory_order_acquire); turn++) relax(turn);
    }

  private:
    void help(int thread) {
        int done = 0;
        for (int t = 0, n = size; t < n; t++) {
            std::atomic<Range>& run = runs[(thread + t) % n].range;
            for (Range left = run.load(std::memory_order_relaxed); left.next < left.end;) {
                Range rest = t ? Range{left.next, left.end - 1} : Range{left.next + 1, left.end};
                if (!run.compare_exchange_weak(left, rest, std::memory_order_acquire, std::memory_order_relaxed)) continue;
                call(work, t ? rest.end : left.next), done++;
                left = rest;
            }
        }
        if (done) unfinished.fetch_sub(done, std::memory_order_release);
    }

    void serve(int thread) {
        const char* known = nullptr;
        int64_t read = 0;
        for (unsigned seen = 0;;) {
            auto idle = [&] { return jobs.load(std::memory_order_relaxed) == seen; };
            const char* weights = upcoming.load(std::memory_order_relaxed);
            int64_t gap = upcoming_stream_bytes.load(std::memory_order_relaxed);
            if (std::exchange(known, weights) != weights) read = 0;
            int64_t most = weights && thread < size ? std::min<int64_t>(MOST_AHEAD, gap / size) : 0;
            for (; read < most && idle(); read += 64) Prefetch(weights + gap * thread / size + read, gap, 2 * gap, 64, 1).next();
            auto bedtime = std::chrono::steady_clock::now() + AWAKE;
            for (int turn = 0; idle(); turn++)
                if (thread >= size || (relax(turn) && std::chrono::steady_clock::now() > bedtime)) jobs.wait(seen);
            seen = jobs;
            if (thread < size) help(thread);
        }
    }

    // After a few microseconds, a waiting thread offers its core, perhaps to the thread that it waits for.
    static bool relax(int turn) {
        if (turn % 512 == 511) return std::this_thread::yield(), true;
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        asm volatile("isb");
#endif
        return false;
    }
};

// Calls work(task) for each task, on the team unless they are too few to be worth sharing.
template <class Work>
INLINE void in_parallel(int tasks, const Work& work, int too_few = 1) {
    if (tasks > too_few) return Team::get().share(tasks, work);
    for (int task = 0; task < tasks; task++) work(task);
}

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
