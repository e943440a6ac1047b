// Tree attention over the paged cache, with the norms, RoPE and the cache write before it.
#pragma once

#include "batch.h"
#include "float_attention.h"
#include "integer_attention.h"

namespace ISA {

struct Attention {
    Cache cache;
    int layer, heads;
    const float* rope;  // null for no rotation
    int window, late_window, first_key;
    Norm q_norm, k_norm, v_norm{};
    const float *sinks = nullptr, *query_scales = nullptr;
    bool output_gate = false, shares_kv = false;

    int width() const { return heads * cache.head_dim; }

    // Without `out`, `x` holds only keys and values, and they are only stored.
    void run(const float* x, const Batch& batch, float* out) const {
        int dim = cache.head_dim, query_width = out ? heads * dim : 0, kv_heads = shares_kv ? 0 : cache.kv_heads;
        Strided<const float> input{x, query_width * (1 + output_gate) + 2 * kv_heads * dim};
        std::vector<Share> shares = out ? even_out(split(batch)) : std::vector<Share>{};
        int runs = ceil_div(batch.rows(), PAGE_TOKENS);
        cache.with_type([&]<class T>(T*) {
            auto store_run = [&](int task) {
                int first = task % runs * PAGE_TOKENS;
                for (int row = first; row < std::min(first + PAGE_TOKENS, batch.rows()); row++)
                    store_row<T>(input[row] + query_width, batch, row, task / runs);
            };
            in_parallel(kv_heads * runs, store_run);
            in_parallel(shares.size(), [&](int task) {
                if (shares[task].first < shares[task].end) attend<T>(input, batch, shares[task], {out, query_width});
            });
        });
    }

  private:
    static constexpr int SHARE_QUERIES = 48;

    struct Share {  // rows of one sequence, which read each key of one head once between them
        int sequence, kv_head, first, end;

        void cut(int parts, std::vector<Share>& into) const {
            for (int p = 0, rows = end - first; p < parts; p++)
                into.push_back({sequence, kv_head, first + rows * p / parts, first + rows * (p + 1) / parts});
        }
    };

    std::vector<Share> split(const Batch& batch) const {
        std::vector<Share> shares;
        for (int kv_head = 0, group = heads / cache.kv_heads; kv_head < cache.kv_heads; kv_head++)
            for (int s = 0; s < std::ssize(batch.pages); s++) {
                int first = batch.row_starts[s], end = batch.row_starts[s + 1];
                if (first == end) continue;
                Share{s, kv_head, first, end}.cut(ceil_div(end - first, std::max(1, SHARE_QUERIES / group)), shares);
            }
        return shares;
    }

    // A lone tree has too few shares for the threads to come out even, so those left over are cut up, and all are dealt
    // into the threads' runs. Some may then be empty.
    static std::vector<Share> even_out(std::vector<Share> shares) {
        int threads = Team::get().threads(), rounds = ceil_div(shares.size(), threads), over = shares.size() % threads;
        if (!over || rounds > 8) return shares;
        std::vector<Share> cut(shares.begin(), shares.end() - over), dealt(rounds * threads);
        for (auto share = shares.end() - over; share != shares.end(); share++) share->cut(threads / over, cut);
        for (size_t i = 0; i < cut.size(); i++) dealt[i % threads * rounds + i / threads] = cut[i];
        return dealt;
    }

    template <class T>
    void encode(const float* head, const Norm& norm, int64_t position, float scale, float* out) const {
        int dim = cache.head_dim, half = dim / 2;
        norm.apply(head, out, dim);
        for (int d = 0; d < dim; d++) out[d] *= scale;
        if (rope) {
            const float *cos = rope + position * dim, *sin = cos + half;
            for (int d = 0; d < half; d++) {
                float a = out[d], b = out[d + half];
                out[d] = a * cos[d] - b * sin[d], out[d + half] = b * cos[d] + a * sin[d];
            }
        }
        if constexpr (sizeof(T) == 1) hadamard(out, dim);  // keys have outliers
    }

    template <class T>
    void store_row(const float* kv, const Batch& batch, int row, int head) const {
        alignas(64) float key[MAX_HEAD_DIM], value[MAX_HEAD_DIM];
        encode<T>(kv + head * cache.head_dim, k_norm, batch.positions[row], 1, key);
        v_norm.apply(kv + (cache.kv_heads + head) * cache.head_dim, value, cache.head_dim);
        cache.at<T>(layer, batch.slots[row] / PAGE_TOKENS, head).write(batch.slots[row] % PAGE_TOKENS, key, value);
    }

    int first_seen(const Batch& batch, int row) const {
        int own_window = batch.trunks[row] > window ? late_window : window;
        return std::min(std::max<int64_t>(first_key, batch.positions[row] - own_window + 1), batch.trunks[row]);
    }

    template <class T>
    void attend(Strided<const float> input, const Batch& batch, Share share, Strided<float> out) const {
        int dim = cache.head_dim, group = heads / cache.kv_heads, count = (share.end - share.first) * group;
        auto row_of = [&](int q) { return share.first + q / group; };
        auto head_of = [&](int q) { return share.kv_head * group + q % group; };
        static thread_local Scratch scratch[3];
        int strips = ceil_div(dim, PANEL), stride = count | 1;  // odd, to spread one query's strips over the cache sets
        Strided<Strip> queries{scratch[0].take<Strip>(2 * strips * stride), stride}, sums = queries.from(strips, 0);
        Sight* sights = scratch[1].take<Sight>(count);
        Normalizer* normalizers = scratch[2].take<Normalizer>(count);

        for (int q = 0; q < count; q++) {
            int row = row_of(q);
            alignas(64) float query[MAX_HEAD_DIM];
            float scale = LOG2_E / std::sqrt(float(dim)) * (query_scales ? query_scales[batch.positions[row]] : 1);
            encode<T>(input[row] + head_of(q) * dim, q_norm, batch.positions[row], scale, query);
            for (int s = 0; s < strips; s++) std::memcpy(queries[s][q], query + s * PANEL, sizeof(Strip));
            sights[q] = {first_seen(batch, row), int(batch.trunks[row]), batch.branches[row]};
        }
        Context<T> context(cache, layer, share.kv_head, batch.pages[share.sequence].data(), {sights, size_t(count)});
        weigh_values(context, queries, sums, normalizers);
        for (int q = 0; q < count; q++) {
            int row = row_of(q), head = head_of(q);
            float sink = sinks ? std::exp2(sinks[head] * LOG2_E - normalizers[q].top) : 0;
            float inverse = 1 / (normalizers[q].total + sink);
            for (int d = 0; d < dim; d += LANES) {
                Floats y = load(sums[d / PANEL][q] + d % PANEL) * inverse;
                if (output_gate) y = times_sigmoid(y, load(input[row + 1] - width() + head * dim + d));
                store(out[row] + head * dim + d, y);
            }
        }
    }
};

}  // namespace ISA
