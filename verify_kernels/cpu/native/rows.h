// Steps on one row of activations.
#pragma once

#include "simd.h"

namespace ISA {

constexpr int BLOCK = 64;  // values that are rotated together and share a scale
constexpr int BLOCK_VECTORS = BLOCK / LANES;

template <class T>
INLINE void widen_row(const T* from, int width, float* to) {
    int i = 0;
    for (; i + LANES <= width; i += LANES) store(to + i, widen(from + i));
    T rest[LANES] = {};
    std::copy(from + i, from + width, rest);
    store_some(to + i, widen(rest), width - i);
}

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

// A norm as an operation of its own.
struct NormOp {
    Norm norm;
    int size;

    int width() const { return size; }

    void run(const float* x, int rows, float* out, bool add, const int64_t* /* lora_ids */ = nullptr) const {
        for (int row = 0; row < rows; row++, x += size, out += size) {
            float factor = norm.factor(x, size);
            for (int i = 0; i < size; i += LANES) {
                Floats y = norm.at(x, i, size, factor);
                store_some(out + i, add ? y + load_some(out + i, size - i) : y, size - i);
            }
        }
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

// Inputs that are summed as integers, under one scale.
constexpr int RUN = SHORT ? 32 : BLOCK, RUNS = BLOCK / RUN, RUN_VECTORS = RUN / LANES;

// Joins the lanes that feed the same 16-bit sum.
template <int Distance = LANES / 2, class V>
INLINE V sum_by_pairs(V v) {
    if constexpr (Distance == 2) return v + swap_lanes<1>(v);
    else return sum_by_pairs<Distance / 2>(v + swap_lanes<Distance>(v));
}

// A 16-bit sum is a dot product of 16 weights and 16 inputs, so it is at most the product of their lengths.
// Rounding adds up to 2 to each length.
constexpr float WEIGHT_LENGTH = 204, INPUT_LENGTH = 156;
static_assert((WEIGHT_LENGTH + 2) * (INPUT_LENGTH + 2) <= INT16_MAX);

// The least step, from `step` up, that keeps the values of each 16-bit sum within a length, in every run of the width.
INLINE float short_step(const float* x, int width, float step, float length) {
    if constexpr (!SHORT) return step;
    Floats longest{};
    for (const float* run = x; run < x + width; run += RUN) {
        Floats squares{};
        UNROLL for (int i = 0; i < RUN; i += LANES) {
            Floats v = load(run + i) * (1 / step);
            squares = fma(v, v, squares);
        }
        longest = max(sum_by_pairs(squares), longest);
    }
    return step * std::max(1.0f, std::sqrt(max_lanes(longest)) * (1 / length));
}

// One block of one row, ready for `dot`. No scale spans two rows, so a row's result never depends on its batch.
struct ByteBlock {
    int8_t values[BLOCK];
    float steps[RUNS];
    int32_t starts[RUNS];  // where the sums begin, to cancel DOT_BIAS

    INLINE void quantize(Floats (&block)[BLOCK_VECTORS]) {
        hadamard(block);
        UNROLL for (int run = 0; run < RUNS; run++) {
            const Floats* x = block + run * RUN_VECTORS;
            Floats top = splat(1e-30f);
            UNROLL for (int i = 0; i < RUN_VECTORS; i++) {
                top = max(abs(x[i]), top);
                if (SHORT) top = max(abs(x[i] + swap_lanes<1>(x[i])), top);  // or 255 times a pair would saturate
            }
            steps[run] = short_step(reinterpret_cast<const float*>(x), RUN, max_lanes(top) * (1.0f / 127), INPUT_LENGTH);
            Ints total{};
            UNROLL for (int i = 0; i < RUN_VECTORS; i++) {
                Ints rounded = nearest(x[i] * (1 / steps[run]));
                store_bytes(values + run * RUN + i * LANES, rounded);
                total += rounded * -DOT_BIAS;
            }
            if constexpr (SHORT) total = sum_by_pairs(total), starts[run] = uint16_t(total[0]) | uint32_t(total[2]) << 16;
            else starts[run] = sum_lanes(total);
        }
    }
};

// x * sigmoid(z)
INLINE Floats times_sigmoid(Floats x, Floats z) {
    Floats small = exp2(abs(z) * -LOG2_E);
    return x * (z < 0 ? small : splat(1.0f)) / (1 + small);
}

// See Activation in interface.py.
struct Activation {
    float slope = 1, cubic = 0, limit = INF, up_offset = 0;

    INLINE Floats operator()(Floats gate, Floats up) const {
        gate = gate > limit ? splat(limit) : gate;
        up = up > limit ? splat(limit) : up < -limit ? splat(-limit) : up;
        return times_sigmoid(gate, gate * (slope + cubic * gate * gate)) * (up + up_offset);
    }
};

}  // namespace ISA
