// Tree attention over the paged cache, with the norms, RoPE and the cache write before it.
//
// A row's bits depend only on the keys that it sees. Scores are summed along the head and values in the order of
// their keys, where a hidden key adds an exact zero. Only the softmax's total is summed across lanes, so a row's
// branch is gathered into position order for it.
#pragma once

#include "cache.h"

namespace ISA {

// See batch.py.
struct Batch {
    const int64_t *trunks, *branches, *positions, *slots, *row_starts, *pages;
    int sequences, most_pages;

    int rows() const { return row_starts[sequences]; }
    int key_end(int row) const { return trunks[row] + std::bit_width(uint64_t(branches[row])); }
};

struct Attention {
    Cache cache;
    int layer, heads;
    const float* rope;
    int window, first_key;
    Norm q_norm, k_norm;

    // Without `out`, `x` holds only keys and values, and they are only stored.
    void run(const float* x, const Batch& batch, float* out) const {
        int dim = cache.head_dim, query_width = out ? heads * dim : 0, kv_heads = cache.kv_heads;
        Strided<const float> input{x, query_width + 2 * kv_heads * dim};
        std::vector<Share> shares = out ? split(batch) : std::vector<Share>{};
        int runs = ceil_div(batch.rows(), PAGE_TOKENS);
        Tasks stores(kv_heads * runs), queries(kv_heads * shares.size());
        cache.with_type([&]<class T>(T*) {
#pragma omp parallel num_threads(thread_count)
            {
                stores.each([&](int task) {
                    int first = task % runs * PAGE_TOKENS;
                    for (int row = first; row < std::min(first + PAGE_TOKENS, batch.rows()); row++)
                        store_row<T>(input[row] + query_width, batch, row, task / runs);
                });
#pragma omp barrier
                queries.each([&](int task) {
                    attend<T>(input, batch, shares[task % shares.size()], task / shares.size(), {out, query_width});
                });
            }
        });
    }

  private:
    struct Share {  // rows of one sequence, which read each key once between them
        int sequence, first, end;
    };

    std::vector<Share> split(const Batch& batch) const {
        std::vector<Share> shares;
        int group = heads / cache.kv_heads;
        for (int s = 0; s < batch.sequences; s++) {
            int first = batch.row_starts[s], rows = batch.row_starts[s + 1] - first;
            if (!rows) continue;
            // Scores must stay in L2, and a lone tree is cut in two so that the threads come out even.
            int queries = batch.key_end(first + rows - 1) > 3000 || batch.rows() * group <= 48 ? 24 : 48;
            int parts = ceil_div(rows, std::max(1, queries / group));
            for (int p = 0; p < parts; p++) shares.push_back({s, first + rows * p / parts, first + rows * (p + 1) / parts});
        }
        return shares;
    }

    template <class T>
    void encode(const float* head, const Norm& norm, int64_t position, float scale, float* out) const {
        int dim = cache.head_dim, half = dim / 2;
        const float *cos = rope + position * dim, *sin = cos + half;
        norm.apply(head, out, dim);
        for (int d = 0; d < half; d++) {
            float a = out[d] * scale, b = out[d + half] * scale;
            out[d] = a * cos[d] - b * sin[d], out[d + half] = b * cos[d] + a * sin[d];
        }
        if constexpr (HeadPage<T>::SCALED) hadamard(out, dim);  // keys have outliers
    }

    template <class T>
    void store_row(const float* kv, const Batch& batch, int row, int head) const {
        alignas(64) float key[MAX_HEAD_DIM];
        encode<T>(kv + head * cache.head_dim, k_norm, batch.positions[row], 1, key);
        cache.at<T>(layer, batch.slots[row] / PAGE_TOKENS, head)
            .write(batch.slots[row] % PAGE_TOKENS, key, kv + (cache.kv_heads + head) * cache.head_dim);
    }

    int first_seen(const Batch& batch, int row) const {
        return std::min(std::max<int64_t>(first_key, batch.positions[row] - window + 1), batch.trunks[row]);
    }

    template <class T>
    void attend(Strided<const float> input, const Batch& batch, Share share, int kv_head, Strided<float> out) const {
        int dim = cache.head_dim, group = heads / cache.kv_heads, count = (share.end - share.first) * group;
        int first = INT32_MAX, end = 0;
        for (int row = share.first; row < share.end; row++)
            first = std::min(first, first_seen(batch, row)), end = std::max(end, batch.key_end(row));
        int base = first / PANEL * PANEL, last_page = (end - 1) / PAGE_TOKENS;
        auto page = [&](int key) {
            int index = std::clamp(key / PAGE_TOKENS, first / PAGE_TOKENS, last_page);
            return cache.at<T>(layer, batch.pages[int64_t(share.sequence) * batch.most_pages + index], kv_head);
        };

        static thread_local Scratch scratch;
        int width = round_up(dim, PANEL), span = round_up(end - base, 2 * PANEL) + 16;  // rows fall in different sets
        float* memory = scratch.take<float>(int64_t(count) * (2 * width + span + 1));
        Strided<float> queries{memory, width}, sums{queries[count], width}, scores{sums[count], span};
        float* totals = scores[count];
        alignas(64) float wide[MAX_HEAD_DIM * PANEL];
        int half_bytes = PAGE_TOKENS * dim * sizeof(T);

        for (int q = 0; q < count; q++) {
            int row = share.first + q / group, head = kv_head * group + q % group;
            encode<T>(input[row] + head * dim, q_norm, batch.positions[row], LOG2_E / std::sqrt(float(dim)), queries[q]);
        }
        for (int key = base; key < end; key += PANEL) {
            fetch(page(key + PANEL).keys, half_bytes);
            page(key).read_keys({wide, PANEL});
            page(key + PAGE_TOKENS).read_keys({wide + PAGE_TOKENS, PANEL});
            float_product(scores.from(0, key - base), queries, {wide, PANEL}, count, dim, false,
                          page(key + PANEL + PAGE_TOKENS).keys, half_bytes);
        }
        for (int q = 0; q < count; q++) totals[q] = soften(scores[q], batch, share.first + q / group, base, end);
        if (width > dim) std::fill_n(wide, PANEL * width, 0);
        for (int key = base; key < end; key += PANEL) {
            page(key).read_values({wide, width});
            page(key + PAGE_TOKENS).read_values({wide + PAGE_TOKENS * width, width});
            int skipped = std::max(first - key, 0), depth = std::min(end - key, PANEL) - skipped;
            for (int d = 0; d < width; d += PANEL)
                float_product(sums.from(0, d), scores.from(0, key - base + skipped), {wide + skipped * width + d, width},
                              count, depth, key > base, page(key + PANEL + d / PANEL % 2 * PAGE_TOKENS).values(), half_bytes);
        }
        for (int q = 0; q < count; q++) {
            float* to = out[share.first + q / group] + (kv_head * group + q % group) * dim;
            for (int d = 0; d < dim; d += LANES) store(to + d, load(sums[q] + d) * (1 / totals[q]));
        }
    }

    static void fetch(const void* from, int bytes) {
        for (int at = 0; at < bytes; at += 64) __builtin_prefetch(static_cast<const char*>(from) + at, 0, 2);
    }

    // Turns the scores of keys `base` to `end` into weights, with zero for each hidden key. Returns their total.
    float soften(float* scores, const Batch& batch, int row, int base, int end) const {
        int first = first_seen(batch, row) - base, trunk = batch.trunks[row] - base, seen = trunk;
        uint64_t branch = batch.branches[row];
        for (uint64_t bits = branch; bits; bits &= bits - 1) scores[seen++] = scores[trunk + std::countr_zero(bits)];
        int stop = round_up(seen, LANES);
        std::fill(scores, scores + first, -INF);
        std::fill(scores + seen, scores + stop, -INF);
        Floats tops = splat(-INF), total{};
        for (int i = 0; i < stop; i += LANES) tops = max(tops, load(scores + i));
        float top = max_lanes(tops);
        for (int i = 0; i < stop; i += LANES) {
            Floats weights = exp2(load(scores + i) - top);
            store(scores + i, weights);
            total += weights;
        }
        std::fill(scores + std::min(stop, end - base), scores + end - base, 0);
        for (uint64_t bits = branch; bits; bits ^= std::bit_floor(bits))
            scores[trunk + std::bit_width(bits) - 1] = std::exchange(scores[--seen], 0);
        return sum_lanes(total);
    }
};

}  // namespace ISA
