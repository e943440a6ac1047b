// Attention in 16-bit integers, of which x86 multiplies twice as many at a time as floats.
//
// Sums of integers are exact, so a row's bits depend only on the keys that it sees, wherever they lie.
#pragma once

#include "context.h"

namespace ISA {

constexpr int CHUNK_PAGES = 4, CHUNK = CHUNK_PAGES * PAGE_TOKENS;  // keys whose weighted values are summed in 32 bits
constexpr int TOP_WEIGHT = INT16_MAX;
static_assert(int64_t(CHUNK) * TOP_WEIGHT * TOP_VALUE <= INT32_MAX);

// 16-bit inputs are multiplied in pairs, and in units of 16: a page's tokens, or as many of a head's coordinates.
constexpr int UNIT_PAIRS = 8, STRIP_UNITS = PANEL / UNIT_PAIRS;
using IntStrip = int32_t[PANEL];

// Asks for the next chunk's pages at an even pace while tiles compute.
struct PagePrefetch {
    static constexpr int PAIRS = 64 / TILE_WIDTH;  // between calls, which then ask for as many lines as one tile reads
    const char* at[CHUNK_PAGES];
    int offset, stride;

    INLINE void next() {
        UNROLL for (const char* page : at) __builtin_prefetch(page + offset, 0, 3);
        offset += stride;
    }
};

// Where a tile's weights lie, in pairs.
struct Units {
    const int16_t* at[MAX_HEAD_DIM / 16];
    int count;
    int64_t pair_stride, vector_stride;
};

template <int Rows>
[[gnu::noinline]] void short_tile(IntStrip* out, int column, Strided<const IntStrip> x, const Units& w, PagePrefetch& pace) {
    PagePrefetch ahead = pace;
    Ints sums[Rows][TILE_VECTORS] = {};
    _Pragma("GCC unroll 1") for (unsigned unit = 0; unit < unsigned(w.count); unit++) {
        const int32_t* inputs = *x[unit / STRIP_UNITS] + unit % STRIP_UNITS * UNIT_PAIRS;
        const int16_t* from = w.at[unit];
        UNROLL for (int pair = 0; pair < UNIT_PAIRS; pair++, from += 2 * w.pair_stride) {
            Ints weights[TILE_VECTORS];
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) weights[v] = load<Ints>(from + 2 * v * w.vector_stride);
            if (pair % PagePrefetch::PAIRS == 0) ahead.next();
            UNROLL for (int r = 0; r < Rows; r++) {
                Ints input = splat_word(inputs + r * PANEL + pair);
                UNROLL for (int v = 0; v < TILE_VECTORS; v++) sums[r][v] = dot_shorts(sums[r][v], weights[v], input);
            }
        }
    }
    UNROLL for (int r = 0; r < Rows; r++)
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) store(out[r] + column + v * LANES, sums[r][v]);
    pace.offset = ahead.offset;
}

// Two passes over the keys: one for the scores and their largest, and one to weigh the values.
class IntegerAttention {
    static constexpr int VECTORS = CHUNK / LANES, CHUNK_STRIPS = CHUNK / PANEL;
    static constexpr float TOTAL_BITS = 26;  // of a weight, in the total
    static constexpr float LOG_SLACK = 0.1f;  // by which `rough_log2` may fall short

    struct Query {
        Floats tops = splat(-INF), value_tops = splat(-INF);  // of its scores, and of those times their values' steps
        int64_t totals[LANES]{};
        float step, top, gain;  // `gain` takes the largest weight, times its value's step, to TOP_WEIGHT
    };

    const Context<int16_t>& context;
    int dim = context.cache.head_dim, count = context.queries(), strips = ceil_div(dim, PANEL);
    int base = context.first / CHUNK * CHUNK;
    Query* queries;
    Strided<IntStrip> coordinates, scores, weights, products;  // the scores become floats in place
    int64_t* sums;  // [count][dim]

  public:
    IntegerAttention(const Context<int16_t>& context, Strided<Strip> floats) : context(context) {
        static thread_local Scratch scratch[3];
        int stride = count | 1;  // odd, to spread one query's strips over the cache sets
        int score_strips = ceil_div(context.end - base, CHUNK) * CHUNK_STRIPS;
        coordinates = {scratch[0].take<IntStrip>(stride * (2 * strips + 1 + score_strips)), stride};
        products = coordinates.from(strips, 0), weights = products.from(strips, 0), scores = weights.from(1, 0);
        std::fill_n(queries = scratch[1].take<Query>(count), count, Query{});
        std::fill_n(sums = scratch[2].take<int64_t>(count * dim), count * dim, 0);
        for (int q = 0; q < count; q++) {
            alignas(64) float query[MAX_HEAD_DIM];
            for (int s = 0; s < strips; s++) std::memcpy(query + s * PANEL, floats[s][q], sizeof(Strip));
            float inverse = 1 / (queries[q].step = length_step(query, dim));
            for (unsigned d = 0; d < unsigned(dim); d += LANES)
                store(coordinates[d / 2 / PANEL][q] + d / 2 % PANEL,
                      __builtin_convertvector(nearest(load(query + d) * inverse), Vector<int16_t>));
        }
    }

    void run(Strided<Strip> out, Normalizer* normalizers) {
        for (int key = base; key < context.end; key += CHUNK) multiply_keys(key), scale_scores(key);
        for (Query& query : std::span(queries, count)) {
            query.top = max_lanes(query.tops);
            query.gain = TOP_WEIGHT * std::exp2(query.top - max_lanes(query.value_tops) - LOG_SLACK - TOTAL_BITS);
        }
        for (int key = base; key < context.end; key += CHUNK) weigh(key), multiply_values(key);
        for (int q = 0; q < count; q++) {
            int64_t total = 0;
            for (int lane = 0; lane < LANES; lane++) total += queries[q].totals[lane];
            normalizers[q] = {queries[q].top, total * std::exp2(-TOTAL_BITS)};
            float step = std::exp2(-TOTAL_BITS) / queries[q].gain;
            for (unsigned d = 0; d < unsigned(dim); d += LANES) store(out[d / PANEL][q] + d % PANEL, longs_to_floats(sums + q * dim + d) * step);
        }
    }

  private:
    void multiply(IntStrip* out, int column, Strided<IntStrip> x, const Units& units, PagePrefetch& ahead) const {
        each_tile<BYTE_ROWS>(count, [&](auto height, int row) {
            short_tile<height>(out + row, column, {x.at + row, x.stride}, units, ahead);
        });
    }

    PagePrefetch prefetch(int key, bool values) const {
        PagePrefetch ahead{{}, 0, int(64 / ceil_div(count, BYTE_ROWS))};
        for (int p = 0; p < CHUNK_PAGES; p++) {
            auto page = context.page(key + p * PAGE_TOKENS);
            ahead.at[p] = reinterpret_cast<const char*>(values ? page.values() : page.keys);
            __builtin_prefetch(page.key_steps()), __builtin_prefetch(page.value_steps());
        }
        return ahead;
    }

    void multiply_keys(int key) {
        PagePrefetch ahead = key + CHUNK < context.end ? prefetch(key + CHUNK, false) : prefetch(base, true);
        for (int at = key; at < std::min(key + CHUNK, context.end); at += TILE_WIDTH) {
            auto keys = [&](int token) { return context.page(token).keys + 2 * (token % PAGE_TOKENS); };
            Units units;
            units.count = dim / 16, units.pair_stride = PAGE_TOKENS, units.vector_stride = (keys(at + LANES) - keys(at)) / 2;
            for (int unit = 0; unit < units.count; unit++) units.at[unit] = keys(at) + unit * 16 * PAGE_TOKENS;
            multiply(scores[(at - base) / PANEL], at % PANEL, coordinates, units, ahead);
        }
    }

    void multiply_values(int key) {
        PagePrefetch ahead = prefetch(key + CHUNK, true);
        Units units;
        units.count = ceil_div(std::min(CHUNK, context.end - key), PAGE_TOKENS), units.pair_stride = dim;
        for (int unit = 0; unit < units.count; unit++) units.at[unit] = context.page(key + unit * PAGE_TOKENS).values();
        for (int d = 0; d < dim; d += TILE_WIDTH) {
            units.vector_stride = d + LANES < dim ? LANES : 0;
            multiply(products[d / PANEL], d % PANEL, weights, units, ahead);
            for (int unit = 0; unit < units.count; unit++) units.at[unit] += 2 * TILE_WIDTH;
        }
        for (int64_t d = 0, width = dim; d < width; d += 16) {
            const IntStrip* from = products[d / PANEL];
            int64_t* to = sums + d;
            for (int q = 0, queries = count; q < queries; q++, to += width)
                UNROLL for (int i = 0; i < 16; i += LANES) add_to_longs(to + i, from[q] + d % PANEL + i);
        }
    }

    // Slots outside the keys may hold anything, so they get a step of 0.
    INLINE void read_steps(int key, bool values, Floats (&steps)[VECTORS]) const {
        for (int p = 0; p < CHUNK_PAGES; p++) {
            auto page = context.page(key + p * PAGE_TOKENS);
            std::memcpy(steps + p * PAGE_TOKENS / LANES, values ? page.value_steps() : page.key_steps(), PAGE_TOKENS * sizeof(float));
        }
        if (uint64_t real = seen({context.first, context.end, 0}, key); ~real)
            for (int v = 0; v < VECTORS; v++) steps[v] = lanes_of(real >> v * LANES) ? steps[v] : Floats{};
    }

    // A bit for each of the chunk's keys.
    INLINE static uint64_t seen(Sight sight, int key) {
        auto below = [](int n) { return n <= 0 ? 0 : n >= CHUNK ? ~0ull : (1ull << n) - 1; };
        int trunk = sight.trunk - key;
        uint64_t branch = std::abs(trunk) >= CHUNK ? 0 : trunk >= 0 ? sight.branch << trunk : sight.branch >> -trunk;
        return (below(trunk) & ~below(sight.first - key)) | branch;
    }

    INLINE static Ints lanes_of(uint32_t bits) {
        Ints own;
        UNROLL for (int lane = 0; lane < LANES; lane++) own[lane] = 1 << lane;
        return (splat(int32_t(bits)) & own) != 0;
    }

    INLINE static Floats rough_log2(Floats x) { return to_floats(Ints(x)) * 0x1p-23f - 127; }

    INLINE int32_t* score_vector(int key, int q, int v) const {
        return scores[unsigned(key - base) / PANEL + v * LANES / PANEL][q] + v * LANES % PANEL;
    }

    void scale_scores(int key) {
        Floats steps[VECTORS], value_logs[VECTORS];
        read_steps(key, false, steps), read_steps(key, true, value_logs);
        for (Floats& v : value_logs) v = rough_log2(v);
        for (int q = 0; q < count; q++) {
            Floats tops = queries[q].tops, value_tops = queries[q].value_tops, step = splat(queries[q].step);
            auto scale = [&](auto hide) __attribute__((always_inline)) {
                UNROLL for (int v = 0; v < VECTORS; v++) {
                    Floats score = hide(to_floats(load<Ints>(score_vector(key, q, v))) * steps[v] * step, v);
                    store(score_vector(key, q, v), score);
                    tops = max(tops, score), value_tops = max(value_tops, score + value_logs[v]);
                }
            };
            if (uint64_t bits = seen(context.sights[q], key); ~bits)
                scale([&](Floats score, int v) { return lanes_of(bits >> v * LANES) ? score : splat(-INF); });
            else scale([](Floats score, int) { return score; });
            queries[q].tops = tops, queries[q].value_tops = value_tops;
        }
    }

    // A long context has many weights below one unit. So that they still count on average, a weight is rounded up with a
    // chance that equals its fraction. The draw is the low bits of its value's step, and so moves with the key.
    void weigh(int key) {
        Floats steps[VECTORS], draws[VECTORS];
        read_steps(key, true, steps);
        for (int v = 0; v < VECTORS; v++) draws[v] = (to_floats(Ints(steps[v]) & 255) + 0.5f) * (1.0f / 256);
        for (int q = 0; q < count; q++) {
            Floats top = splat(queries[q].top), gain = splat(queries[q].gain);
            Ints total{};
            auto weight = [&](int v) __attribute__((always_inline)) {
                Floats w = rough_exp2<int(TOTAL_BITS)>(load(score_vector(key, q, v)) - top);
                total += __builtin_convertvector(w, Ints);
                return __builtin_convertvector(fma(w * steps[v], gain, draws[v]), Ints);
            };
            UNROLL for (int v = 0; v < VECTORS; v += 2) store_shorts(weights[0][q] + v * LANES / 2, weight(v), weight(v + 1));
            add_to_longs(queries[q].totals, &total);
        }
    }
};

inline void weigh_values(const Context<int16_t>& context, Strided<Strip> queries, Strided<Strip> sums, Normalizer* normalizers) {
    IntegerAttention(context, queries).run(sums, normalizers);
}

}  // namespace ISA
