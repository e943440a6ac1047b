// The paged KV cache. Keys lie transposed, so that a vector holds one coordinate of many keys and no score is ever
// summed across lanes.
#pragma once

#include "threads.h"
#include "tiles.h"

namespace ISA {

constexpr int PAGE_TOKENS = 16;
constexpr int MAX_HEAD_DIM = 512;

constexpr int TOP_VALUE = 1023;  // in int16, which leaves room to sum their products

// The step that gives a vector of int16 a length of 32,000, so that no product of two overflows 32 bits.
INLINE float length_step(const float* x, int width) {
    float top = 127 * byte_step(x, width);
    Floats squares{};
    for (int i = 0; i < width; i += LANES) {
        Floats v = load(x + i) * (1 / top);
        squares = fma(v, v, squares);
    }
    return top * std::sqrt(std::max(sum_lanes(squares), 1.0f)) * (1.0f / 32000);
}

// One head's share of one page: keys [head_dim][PAGE_TOKENS], values [PAGE_TOKENS][head_dim], and for integers a step
// for each key and each value. In int16, each two rows of both are interleaved, since they are multiplied in pairs.
template <class T>
struct HeadPage {
    static constexpr bool SCALED = std::is_integral_v<T>, PAIRED = std::is_same_v<T, int16_t>;
    T* keys;
    int head_dim;

    static int64_t bytes(int head_dim) { return 2 * PAGE_TOKENS * (head_dim * sizeof(T) + SCALED * sizeof(float)); }
    T* values() const { return keys + PAGE_TOKENS * head_dim; }
    float* key_steps() const { return reinterpret_cast<float*>(values() + PAGE_TOKENS * head_dim); }
    float* value_steps() const { return key_steps() + PAGE_TOKENS; }

    INLINE static unsigned index(unsigned row, unsigned column, unsigned width) {
        return PAIRED ? (row / 2 * width + column) * 2 + row % 2 : row * width + column;
    }
    INLINE T& key(int token, int d) const { return keys[index(d, token, PAGE_TOKENS)]; }
    INLINE T& value(int token, int d) const { return values()[index(token, d, head_dim)]; }

    void write(int token, const float* new_key, const float* new_value) const {
        alignas(64) T rounded[2][MAX_HEAD_DIM];
        if constexpr (PAIRED) {
            key_steps()[token] = length_step(new_key, head_dim);
            value_steps()[token] = std::max(byte_step(new_value, head_dim) * (127.0f / TOP_VALUE), 1e-30f);
        } else if constexpr (SCALED) {
            key_steps()[token] = byte_step(new_key, head_dim), value_steps()[token] = byte_step(new_value, head_dim);
        }
        round(new_key, key_steps() + token, rounded[0]), round(new_value, value_steps() + token, rounded[1]);
        for (int d = 0; d < head_dim; d++) key(token, d) = rounded[0][d];
        for (int d = 0; d < head_dim; d++) value(token, d) = rounded[1][d];
    }

    void copy(int token, HeadPage from, int from_token) const {
        for (int d = 0; d < head_dim; d++) key(token, d) = from.key(from_token, d);
        for (int d = 0; d < head_dim; d++) value(token, d) = from.value(from_token, d);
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
    INLINE void round(const float* from, const float* step, T* to) const {
        if constexpr (SCALED) {
            float inverse = 1 / *step;
            for (int d = 0; d < head_dim; d++) to[d] = T(from[d] * inverse + ROUNDER - ROUNDER);
        } else {
            for (int d = 0; d < head_dim; d++) to[d] = T(from[d]);
        }
    }
};

struct Cache {
    Format format;
    char* memory;  // [layers][pages][kv_heads] head pages, which the caller owns
    int layers, pages, kv_heads, head_dim;  // head_dim is a multiple of 16

    template <class Use>
    auto with_type(Use use) const {
        return format == Format::int16 ? use(static_cast<int16_t*>(nullptr)) : ISA::with_type(format, use);
    }

    int64_t page_bytes() const {
        return kv_heads * with_type([&]<class T>(T*) { return HeadPage<T>::bytes(head_dim); });
    }

    template <class T>
    INLINE HeadPage<T> at(int layer, int64_t page, int head) const {
        int64_t index = (int64_t(layer) * pages + page) * kv_heads + head;
        return {reinterpret_cast<T*>(memory + index * HeadPage<T>::bytes(head_dim)), head_dim};
    }

    void move(const std::vector<int64_t>& sources, const std::vector<int64_t>& targets) const {
        with_type([&]<class T>(T*) {
            in_parallel(layers * kv_heads, [&](int task) {
                auto page = [&](int64_t slot) { return at<T>(task / kv_heads, slot / PAGE_TOKENS, task % kv_heads); };
                for (size_t i = 0; i < sources.size(); i++)
                    page(targets[i]).copy(targets[i] % PAGE_TOKENS, page(sources[i]), sources[i] % PAGE_TOKENS);
            });
        });
    }
};

}  // namespace ISA
