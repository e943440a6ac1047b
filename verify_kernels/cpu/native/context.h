// What some queries of one sequence read: one head's keys and values, and which of them each query sees.
#pragma once

#include <span>

#include "cache.h"

namespace ISA {

struct Sight {  // the trunk from `first` on, and then the keys whose bits are set in `branch`
    int first, trunk;
    uint64_t branch;
};

template <class T>
struct Context {
    const Cache& cache;
    int layer, kv_head;
    const int64_t* pages;
    std::span<const Sight> sights;
    int first = INT32_MAX, end = 0;  // of the keys that any query sees

    Context(const Cache& cache, int layer, int kv_head, const int64_t* pages, std::span<const Sight> sights)
        : cache(cache), layer(layer), kv_head(kv_head), pages(pages), sights(sights) {
        for (Sight sight : sights)
            first = std::min(first, sight.first), end = std::max<int>(end, sight.trunk + std::bit_width(sight.branch));
    }

    int queries() const { return sights.size(); }

    // For a key out of range, the nearest page.
    INLINE HeadPage<T> page(int key) const {
        return cache.at<T>(layer, pages[std::clamp(key, first, end - 1) / PAGE_TOKENS], kv_head);
    }
};

// A query's output is its weighted sum of values, over `total`. A key's weight is 2^(score - top).
struct Normalizer {
    float top, total;
};

}  // namespace ISA
