// Attention in float32.
//
// A row's bits depend only on the keys that it sees. Scores are summed along the head and values in the order of
// their keys, where a hidden key adds an exact zero. Only the softmax's total is summed across lanes, so a row's
// branch is gathered into position order for it.
#pragma once

#include "context.h"

namespace ISA {

// One query's softmax, a strip of keys at a time. A long context's scores outgrow the caches, so each strip is looked at
// just after it is made, and weighed just before it is used.
struct Softmax {
    Floats tops = splat(-INF), totals{};

    INLINE void look(const float* strip) {
        Floats top = load(strip);
        UNROLL for (int i = LANES; i < PANEL; i += LANES) top = max(top, load(strip + i));
        tops = max(tops, top);
    }

    // After the last look.
    INLINE void settle() { tops = splat(max_lanes(tops)); }

    // Turns scores into weights. Strips must come in order, since the total is summed in that order.
    INLINE void weigh(float* strip) {
        Floats top = tops, total = totals;
        UNROLL for (int i = 0; i < PANEL; i += LANES) {
            Floats weights = exp2(load(strip + i) - top);
            store(strip + i, weights);
            total += weights;
        }
        totals = total;
    }
};

// One query's scores, for the keys from `base` on. It sees the trunk from `first`, and then its branch.
struct Scores {
    Strided<Strip> strips;
    int base, first, trunk;
    uint64_t branch;

    INLINE float* strip(int key) const { return *strips[unsigned(key - base) / PANEL]; }
    INLINE float& at(int key) const { return strip(key)[unsigned(key) % PANEL]; }

    // Moves the branch's scores into position order, and hides every other key below `end`.
    void line_up(int end) const {
        int seen = trunk;
        for (uint64_t bits = branch; bits; bits &= bits - 1) at(seen++) = at(trunk + std::countr_zero(bits));
        for (int key = base; key < first; key++) at(key) = -INF;
        std::fill(&at(seen - 1) + 1, strip(seen - 1) + PANEL, -INF);
        for (int key = round_up(seen, PANEL); key < end; key += PANEL) std::fill_n(strip(key), PANEL, -INF);
    }

    // Moves the branch's weights back to their keys, and leaves zeros.
    void put_back() const {
        int seen = trunk + std::popcount(branch);
        for (uint64_t bits = branch; bits; bits ^= std::bit_floor(bits))
            at(trunk + std::bit_width(bits) - 1) = std::exchange(at(--seen), 0);
    }
};

template <class T>
void weigh_values(const Context<T>& context, Strided<Strip> queries, Strided<Strip> sums, Normalizer* normalizers) {
    int dim = context.cache.head_dim, count = context.queries(), first = context.first, end = context.end;
    int body = 0, tail = INT32_MAX;  // every query sees all keys from `body` to `tail`
    for (Sight sight : context.sights) body = std::max(body, sight.first), tail = std::min(tail, sight.trunk);
    tail = tail / PANEL * PANEL, body = std::min<int>(round_up(body, PANEL), tail);
    int base = first / PANEL * PANEL, strips = ceil_div(dim, PANEL), bytes = PAGE_TOKENS * dim * sizeof(T);

    static thread_local Scratch scratch[2];
    Strided<Strip> scores{scratch[0].take<Strip>(queries.stride * ceil_div(end - base, PANEL)), queries.stride};
    Softmax* softmaxes = scratch[1].take<Softmax>(count);
    std::fill_n(softmaxes, count, Softmax{});
    auto scores_of = [&](int q) {
        auto [own_first, trunk, branch] = context.sights[q];
        return Scores{scores.from(0, q), base, own_first, trunk, branch};
    };
    alignas(64) Strip wide[MAX_HEAD_DIM];
    auto prefetch = [&](const T* one, const T* other) {
        int64_t gap = (other - one) * int64_t(sizeof(T));
        return Prefetch(one, gap, bytes / 2, bytes / 2, float_prefetches(count, dim));
    };

    for (int key = base; key < end; key += PANEL) {
        context.page(key).read_keys(wide, 0);
        context.page(key + PAGE_TOKENS).read_keys(wide, PAGE_TOKENS);
        Prefetch ahead = key + PANEL < end ? prefetch(context.page(key + PANEL).keys, context.page(key + PANEL + PAGE_TOKENS).keys)
                                           : prefetch(context.page(base).values(), context.page(base + PAGE_TOKENS).values());
        for (int s = 0; s < strips; s++)
            float_product(scores[(key - base) / PANEL], queries[s], wide + s * PANEL, count,
                          std::min(dim - s * PANEL, PANEL), s > 0, ahead);
        if (body <= key && key < tail)
            for (int q = 0; q < count; q++) softmaxes[q].look(scores[(key - base) / PANEL][q]);
    }
    for (int q = 0; q < count; q++) {
        Scores own = scores_of(q);
        own.line_up(end);
        for (int key = base; key < body; key += PANEL) softmaxes[q].look(own.strip(key));
        for (int key = tail; key < end; key += PANEL) softmaxes[q].look(own.strip(key));
        softmaxes[q].settle();
    }
    if (dim % PANEL) std::memset(wide, 0, strips * PANEL * sizeof(Strip));
    for (int key = base; key < end; key += PANEL) {
        if (key < tail)
            for (int q = 0; q < count; q++) softmaxes[q].weigh(scores[(key - base) / PANEL][q]);
        for (int q = 0; key == tail && q < count; q++) {
            Scores own = scores_of(q);
            for (int rest = tail; rest < end; rest += PANEL) softmaxes[q].weigh(own.strip(rest));
            own.put_back();
        }
        context.page(key).read_values(wide);
        context.page(key + PAGE_TOKENS).read_values(wide + PAGE_TOKENS);
        int depth = round_up(std::min(end - key, PANEL), 4);
        Prefetch ahead = prefetch(context.page(key + PANEL).values(), context.page(key + PANEL + PAGE_TOKENS).values());
        for (int s = 0; s < strips; s++) {
            // Slots outside the keys may hold anything, and zero times NaN is not zero.
            for (int k = 0; k < first - key; k++) std::memset(wide[s * PANEL + k], 0, sizeof(Strip));
            for (int k = end - key; k < depth; k++) std::memset(wide[s * PANEL + k], 0, sizeof(Strip));
            float_product(sums[s], scores[(key - base) / PANEL], wide + s * PANEL, count, depth, key > base, ahead);
        }
    }
    for (int q = 0; q < count; q++) normalizers[q] = {softmaxes[q].tops[0], sum_lanes(softmaxes[q].totals)};
}

}  // namespace ISA
