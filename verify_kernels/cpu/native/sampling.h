// Choosing from a row of logits, without sorting it.
#pragma once

#include <functional>
#include <vector>

#include "simd.h"

namespace ISA {

struct Logits {
    const float* values;
    int size;

    INLINE Floats at(int i) const { return load_some(values + i, size - i, -INF); }

    float top() const {
        Floats tops = splat(-INF);
        for (int i = 0; i < size; i += LANES) tops = max(at(i), tops);
        return max_lanes(tops);
    }

    // The sum of exp((logit - top) / temperature) over logits of at least `floor`.
    double mass(float top, double temperature, float floor) const {
        float scale = std::min(LOG2_E / temperature, 1e30);
        double total = 0;
        for (int run = 0; run < size; run += 1024) {
            Floats sums{};
            for (int i = run; i < std::min(run + 1024, size); i += LANES)
                sums += at(i) < floor ? Floats{} : exp2((at(i) - top) * scale);
            total += sum_lanes(sums);
        }
        return total;
    }

    // Calls visit(token) in order for each logit of at least `floor`, which the visitor may raise.
    template <class Visit>
    INLINE void scan(const float& floor, Visit visit) const {
        for (int i = 0; i < size; i += 4 * LANES) {
            Floats tops = max(max(at(i), at(i + LANES)), max(at(i + 2 * LANES), at(i + 3 * LANES)));
            if (max_lanes(tops) < floor) continue;
            for (int token = i; token < std::min(i + 4 * LANES, size); token++)
                if (values[token] >= floor) visit(token);
        }
    }

    std::vector<int> best(int count) const {
        auto better = [&](int a, int b) { return values[a] > values[b] || (values[a] == values[b] && a < b); };
        std::vector<int> heap;
        float floor = -INF;
        if (count > 0)
            scan(floor, [&](int token) {
                heap.push_back(token), std::ranges::push_heap(heap, better);
                if (std::ssize(heap) > count) std::ranges::pop_heap(heap, better), heap.pop_back();
                if (std::ssize(heap) == count) floor = std::nextafter(values[heap[0]], INF);
            });
        std::ranges::sort_heap(heap, better);
        return heap;
    }
};

// See noise.py.
struct Noise {
    static constexpr uint64_t GOLDEN = 0x9E3779B97F4A7C15;
    static constexpr double MOST = 37;  // no noise is higher
    uint64_t key;

    Noise(uint64_t seed, uint64_t position) : key(mix(mix(seed + GOLDEN) + position * GOLDEN)) {}

    static uint64_t mix(uint64_t x) {
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
        x = (x ^ x >> 27) * 0x94D049BB133111EB;
        return x ^ x >> 31;
    }

    uint64_t bits(int token) const { return mix(key + token * GOLDEN); }
    static double gumbel(uint64_t bits) { return -std::log(-std::log1p(-(double(bits >> 12) + 0.5) * 0x1p-52)); }
    // A cheap bound, which spares nearly every token its logarithms.
    static double at_most(uint64_t bits) { return (std::countl_zero(bits) + 1) * 0.6932; }
};

// Returns -1 if no logit is finite.
inline int draw(Logits logits, double temperature, int64_t top_k, double top_p, double min_p, Noise noise) {
    float top = logits.top();
    if (!std::isfinite(top)) return -1;
    if (temperature == 0) {
        int first = -1;
        logits.scan(top, [&](int token) { first = token, top = INF; });
        return first;
    }
    temperature = std::max(temperature, 1e-30);
    float floor = -INF;
    if (0 < top_k && top_k < logits.size) floor = logits.values[logits.best(top_k).back()];
    double nucleus = top_p < 1 ? top_p * logits.mass(top, temperature, floor) : 0;
    floor = std::max<float>(floor, top + temperature * std::max(std::log(min_p), -2 * Noise::MOST));
    // The winner among too many tokens also wins among the right ones, if it is one of them. If it is not, neither is
    // any token below it.
    while (true) {
        int winner = -1;
        double best = -4, inverse = 1 / temperature;  // the top token scores more than this
        logits.scan(floor, [&](int token) {
            double score = (double(logits.values[token]) - top) * inverse;
            uint64_t bits = noise.bits(token);
            if (score + Noise::at_most(bits) > best && (score += Noise::gumbel(bits)) > best) best = score, winner = token;
        });
        if (top_p >= 1 || logits.values[winner] == top) return winner;
        floor = std::nextafter(logits.values[winner], INF);
        if (!(logits.mass(top, temperature, floor) >= nucleus)) return winner;
    }
}

}  // namespace ISA
