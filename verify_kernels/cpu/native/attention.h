// Tree attention over the paged cache, with the norms, RoPE and the cache write before it.
//
// A row's bits depend only on the keys that it sees. Scores are summed along the head and values in the order of
// their keys, where a hidden key adds an exact zero. Only the softmax's total is summed across lanes, so a row's
// branch is gathered into position order for it.
#pragma once

#include "batch.h"
#include "softmax.h"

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
        with_type(cache.format, [&]<class T>(T*) {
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
        if constexpr (HeadPage<T>::SCALED) hadamard(out, dim);  // keys have outliers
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
        int kv_head = share.kv_head;
        int dim = cache.head_dim, group = heads / cache.kv_heads, count = (share.end - share.first) * group;
        int first = INT32_MAX, body = 0, tail = INT32_MAX, end = 0;  // every row sees all keys from `body` to `tail`
        for (int row = share.first; row < share.end; row++) {
            first = std::min(first, first_seen(batch, row)), body = std::max(body, first_seen(batch, row));
            tail = std::min<int>(tail, batch.trunks[row]), end = std::max(end, batch.key_end(row));
        }
        tail = tail / PANEL * PANEL, body = std::min<int>(round_up(body, PANEL), tail);
        int base = first / PANEL * PANEL, last_page = (end - 1) / PAGE_TOKENS;
        auto page = [&](int key) {
            int index = std::clamp(key / PAGE_TOKENS, first / PAGE_TOKENS, last_page);
            return cache.at<T>(layer, batch.pages[share.sequence][index], kv_head);
        };

        // An odd stride spreads one query's strips over the cache sets.
        int strips = ceil_div(dim, PANEL), stride = count | 1, bytes = PAGE_TOKENS * dim * sizeof(T);
        static thread_local Scratch scratch, softmax_scratch;
        Strided<Strip> queries{scratch.take<Strip>(stride * (2 * strips + ceil_div(end - base, PANEL))), stride};
        Strided<Strip> sums = queries.from(strips, 0), scores = sums.from(strips, 0);
        Softmax* softmaxes = softmax_scratch.take<Softmax>(count);
        std::fill_n(softmaxes, count, Softmax{});
        auto scores_of = [&](int q) {
            int row = share.first + q / group;
            return Scores{scores.from(0, q), base, first_seen(batch, row), int(batch.trunks[row]), batch.branches[row]};
        };
        alignas(64) Strip wide[MAX_HEAD_DIM];
        auto prefetch = [&](const T* one, const T* other) {
            int64_t gap = (other - one) * int64_t(sizeof(T));
            return Prefetch(one, gap, bytes / 2, bytes / 2, float_prefetches(count, dim));
        };

        for (int q = 0; q < count; q++) {
            int row = share.first + q / group, head = kv_head * group + q % group;
            float scale = LOG2_E / std::sqrt(float(dim)) * (query_scales ? query_scales[batch.positions[row]] : 1);
            encode<T>(input[row] + head * dim, q_norm, batch.positions[row], scale, wide[0]);
            for (int s = 0; s < strips; s++) std::memcpy(queries[s][q], wide[s], sizeof(Strip));
        }
        for (int key = base; key < end; key += PANEL) {
            page(key).read_keys(wide, 0);
            page(key + PAGE_TOKENS).read_keys(wide, PAGE_TOKENS);
            Prefetch ahead = key + PANEL < end ? prefetch(page(key + PANEL).keys, page(key + PANEL + PAGE_TOKENS).keys)
                                               : prefetch(page(base).values(), page(base + PAGE_TOKENS).values());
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
            page(key).read_values(wide);
            page(key + PAGE_TOKENS).read_values(wide + PAGE_TOKENS);
            int depth = round_up(std::min(end - key, PANEL), 4);
            Prefetch ahead = prefetch(page(key + PANEL).values(), page(key + PANEL + PAGE_TOKENS).values());
            for (int s = 0; s < strips; s++) {
                // Slots outside the keys may hold anything, and zero times NaN is not zero.
                for (int k = 0; k < first - key; k++) std::memset(wide[s * PANEL + k], 0, sizeof(Strip));
                for (int k = end - key; k < depth; k++) std::memset(wide[s * PANEL + k], 0, sizeof(Strip));
                float_product(sums[s], scores[(key - base) / PANEL], wide + s * PANEL, count, depth, key > base, ahead);
            }
        }
        for (int q = 0; q < count; q++) {
            int row = share.first + q / group, head = kv_head * group + q % group;
            float sink = sinks ? std::exp2(sinks[head] * LOG2_E - softmaxes[q].tops[0]) : 0;
            float inverse = 1 / (sum_lanes(softmaxes[q].totals) + sink);
            for (int d = 0; d < dim; d += LANES) {
                Floats y = load(sums[d / PANEL][q] + d % PANEL) * inverse;
                if (output_gate) y = times_sigmoid(y, load(input[row + 1] - width() + head * dim + d));
                store(out[row] + head * dim + d, y);
            }
        }
    }
};

}  // namespace ISA
