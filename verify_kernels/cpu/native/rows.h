// Steps on one row of activations.
#pragma once

#include "simd.h"

namespace ISA {

constexpr int BLOCK = 64;  // values that are rotated together and share a scale
constexpr int BLOCK_VECTORS = BLOCK / LANES;

struct Norm {
    const float* weight;  // null for no norm
    float eps;

    float factor(const float* x, int width) const {
        if (!weight) return 1;
        Floats squares{};
        for (int i = 0; i < width; i += LANES) {
            Floats v = load_some(x + i, width - i);
            squares = fma(v, v, squares);
        }
        return 1 / std::sqrt(sum_lanes(squares) / width + eps);
    }

    // The normed values from `i` on, with zeros past the width.
    INLINE Floats at(const float* x, int i, int width, float factor) const {
        Floats v = load_some(x + i, width - i);
        return weight ? v * factor * load_some(weight + i, width - i) : v;
    }

    void apply(const float* x, float* out, int width) const {
        float scale = factor(x, width);
        for (int i = 0; i < width; i += LANES) store_some(out + i, at(x, i, width, scale), width - i);
    }
};

template <int Distance = 1>
INLINE Floats hadamard_lanes(Floats v) {
    if constexpr (Distance == LANES) return v;
    else {
        Floats sign;
        UNROLL for (int i = 0; i < LANES; i++) sign[i] = i & Distance ? -1 : 1;
        return hadamard_lanes<2 * Distance>(fma(v, sign, swap_lanes<Distance>(v)));
    }
}

// An orthogonal rotation. Done to both sides it leaves a dot product alone, and spreads outliers over the block.
INLINE void hadamard(Floats (&block)[BLOCK_VECTORS]) {
    UNROLL for (Floats& v : block) v = hadamard_lanes(v * 0.125f);
    UNROLL for (int distance = 1; distance < BLOCK_VECTORS; distance *= 2)
        UNROLL for (int i = 0; i < BLOCK_VECTORS; i++)
            if (!(i & distance)) {
                Floats a = block[i], b = block[i + distance];
                block[i] = a + b, block[i + distance] = a - b;
            }
}

inline void hadamard(float* x, int width) {
    for (int at = 0; at + BLOCK <= width; at += BLOCK) {
        Floats block[BLOCK_VECTORS];
        std::memcpy(block, x + at, sizeof block);
        hadamard(block);
        std::memcpy(x + at, block, sizeof block);
    }
}

// The step that maps the largest magnitude to 127. It is never so small that its inverse overflows.
INLINE float byte_step(const float* x, int width) {
    Floats top = splat(1e-30f);
    for (int i = 0; i < width; i += LANES) top = max(top, abs(load_some(x + i, width - i)));
    return max_lanes(top) * (1.0f / 127);
}

// One block of one row, ready for `dot`. No scale spans two rows, so a row's result never depends on its batch.
struct ByteBlock {
    int8_t values[BLOCK];
    float step;
    int32_t start;  // where its sums begin, to cancel DOT_BIAS

    INLINE void quantize(Floats (&block)[BLOCK_VECTORS]) {
        hadamard(block);
        Floats top = splat(1e-30f);
        UNROLL for (Floats v : block) top = max(abs(v), top);
        step = max_lanes(top) * (1.0f / 127);
        float inverse = 1 / step;
        Ints total{};
        UNROLL for (int i = 0; i < BLOCK_VECTORS; i++) {
            Ints rounded = nearest(block[i] * inverse);
            store_bytes(values + i * LANES, rounded);
            total += rounded;
        }
        start = -DOT_BIAS * sum_lanes(total);
    }
};

INLINE Floats silu(Floats x) {
    Floats small = exp2(abs(x) * -LOG2_E);
    return x * (x < 0 ? small : splat(1.0f)) / (1 + small);
}

}  // namespace ISA
