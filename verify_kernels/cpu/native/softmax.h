// One query's softmax, a strip of keys at a time. A long context's scores outgrow the caches, so each strip is looked at
// just after it is made, and weighed just before it is used.
#pragma once

#include "tiles.h"

namespace ISA {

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

}  // namespace ISA
