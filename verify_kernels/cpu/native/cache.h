// The paged KV cache. Keys lie transposed, so that a vector holds one coordinate of many keys and no score is ever
// summed across lanes.
#pragma once

#include "threads.h"
#include "tiles.h"

namespace ISA {

constexpr int PAGE_TOKENS = 16;
constexpr int MAX_HEAD_DIM = 512;

// One head's share of one page: keys [head_dim][PAGE_TOKENS], values [PAGE_TOKENS][head_dim], and for int8 a scale
// for each key and each value.
template <class T>
struct HeadPage {
    static constexpr bool SCALED = std::is_same_v<T, int8_t>;
    T* keys;
    int head_dim;

    static int64_t bytes(int head_dim) { return 2 * PAGE_TOKENS * (head_dim * sizeof(T) + SCALED * sizeof(float)); }
    T* values() const { return keys + PAGE_TOKENS * head_dim; }
    float* key_steps() const { return reinterpret_cast<float*>(values() + PAGE_TOKENS * head_dim); }
    float* value_steps() const { return key_steps() + PAGE_TOKENS; }

    void write(int token, const float* key, const float* value) const {
        write(keys + token, PAGE_TOKENS, key, key_steps() + token);
        write(values() + token * head_dim, 1, value, value_steps() + token);
    }

    void copy(int token, HeadPage from, int from_token) const {
        for (int d = 0; d < head_dim; d++) keys[d * PAGE_TOKENS + token] = from.keys[d * PAGE_TOKENS + from_token];
        std::memmove(values() + token * head_dim, from.values() + from_token * head_dim, head_dim * sizeof(T));
        if constexpr (SCALED)
            key_steps()[token] = from.key_steps()[from_token], value_steps()[token] = from.value_steps()[from_token];
    }

    // Into [head_dim] strips, from that column on.
    INLINE void read_keys(Strip* out, int column) const {
        for (int d = 0; d < head_dim; d++)
            UNROLL for (int t = 0; t < PAGE_TOKENS; t += LANES) {
                Floats v = widen(keys + d * PAGE_TOKENS + t);
                store(out[d] + column + t, SCALED ? v * load(key_steps() + t) : v);
            }
    }

    // Into [head_dim / PANEL][PANEL] strips, from `out[0]` on.
    INLINE void read_values(Strip* out) const {
        for (unsigned d = 0; d < unsigned(head_dim); d += LANES)
            UNROLL for (int t = 0; t < PAGE_TOKENS; t++) {
                Floats v = widen(values() + t * head_dim + d);
                store(out[d / PANEL * PANEL + t] + d % PANEL, SCALED ? v * value_steps()[t] : v);
            }
    }

  private:
    INLINE void write(T* to, int stride, const float* from, float* step) const {
        if constexpr (SCALED) {
            float inverse = 1 / (*step = byte_step(from, head_dim));
            for (int d = 0; d < head_dim; d++) to[d * stride] = int8_t(from[d] * inverse + ROUNDER - ROUNDER);
        } else {
            for (int d = 0; d < head_dim; d++) to[d * stride] = T(from[d]);
        }
    }
};

struct Cache {
    Format format;
    char* memory;  // [layers][pages][kv_heads] head pages, which the caller owns
    int layers, pages, kv_heads, head_dim;  // head_dim is a multiple of 16

    int64_t page_bytes() const {
        return kv_heads * with_type(format, [&]<class T>(T*) { return HeadPage<T>::bytes(head_dim); });
    }

    template <class T>
    INLINE HeadPage<T> at(int layer, int64_t page, int head) const {
        int64_t index = (int64_t(layer) * pages + page) * kv_heads + head;
        return {reinterpret_cast<T*>(memory + index * HeadPage<T>::bytes(head_dim)), head_dim};
    }

    void move(const std::vector<int64_t>& sources, const std::vector<int64_t>& targets) const {
        with_type(format, [&]<class T>(T*) {
            in_parallel(layers * kv_heads, [&](int task) {
                auto page = [&](int64_t slot) { return at<T>(task / kv_heads, slot / PAGE_TOKENS, task % kv_heads); };
                for (size_t i = 0; i < sources.size(); i++)
                    page(targets[i]).copy(targets[i] % PAGE_TOKENS, page(sources[i]), sources[i] % PAGE_TOKENS);
            });
        });
    }
};

}  // namespace ISA
