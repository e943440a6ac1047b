// How weights lie in memory: panel after panel, and in each a block for every BLOCK inputs, read front to back.
#pragma once

#include "tiles.h"

namespace ISA {

// `set` writes one output's weights into a panel's blocks. It may overwrite them, and returns the output's scale.

template <class T>
struct FloatWeights {
    T values[BLOCK][PANEL];

    static float set(FloatWeights* blocks, int column, float* weights, int width) {
        for (int k = 0; k < width; k++) blocks[k / BLOCK].values[k % BLOCK][column] = T(weights[k]);
        return 1;
    }
};

// Rotated, with one scale for each output.
struct Int8Weights {
    uint8_t values[BLOCK / 4][PANEL][4];

    static float set(Int8Weights* blocks, int column, float* weights, int width) {
        hadamard(weights, width);
        float step = byte_step(weights, width);
        for (int k = 0; k < width; k += LANES) {
            uint8_t bytes[LANES];
            store_bytes(bytes, nearest(load(weights + k) * (1 / step)) + 128);
            for (int i = 0; i < LANES; i += 4) std::memcpy(blocks[k / BLOCK].values[(k + i) % BLOCK / 4][column], bytes + i, 4);
        }
        return step;
    }
};

// Rotated weights are close to normal, so the 16 levels are Lloyd and Max's for a normal variable, not evenly spaced.
// Each output has a scale in each block.
struct Int4Weights {
    uint8_t nibbles[BLOCK / 8][PANEL][4];  // the low ones hold the first half of the block
    BFloat16 steps[PANEL];

    static constexpr uint8_t LEVELS[16] = {1, 32, 53, 70, 84, 97, 110, 122, 134, 146, 159, 172, 186, 203, 224, 255};

    INLINE void unpack(Int8Weights& out) const {
        auto from = &nibbles[0][0][0];
        auto to = &out.values[0][0][0];
        UNROLL for (size_t i = 0; i < sizeof nibbles; i += sizeof(Bytes)) {
            Ints both = load<Ints>(from + i);
            store(to + i, look_up(LEVELS, Bytes(both) & 15));
            store(to + i + sizeof nibbles, look_up(LEVELS, Bytes(both >> 4) & 15));
        }
    }

    static float set(Int4Weights* blocks, int column, float* weights, int width) {
        hadamard(weights, width);
        for (int k = 0; k < width; k += BLOCK) blocks[k / BLOCK].set_block(column, weights + k);
        return 1;
    }

  private:
    // Tries scales around the one that fits the largest weight, and keeps the one with the least squared error.
    void set_block(int column, const float* weights) {
        float widest = byte_step(weights, BLOCK), best_fit = -1;
        int32_t codes[BLOCK], best[BLOCK] = {};
        for (int trial = 0; trial < 12; trial++) {
            float inverse = 1 / (widest * (0.86f + 0.05f * trial));
            Floats along{}, squares{};
            for (int k = 0; k < BLOCK; k += LANES) {
                Floats w = load(weights + k), size = abs(w) * inverse, level = splat(LEVELS[8] - 128.0f);
                Ints code{};
                UNROLL for (int i = 9; i < 16; i++) {
                    auto above = size > (LEVELS[i - 1] + LEVELS[i]) / 2.0f - 128;
                    level = above ? splat(LEVELS[i] - 128.0f) : level;
                    code = above ? splat(i - 8) : code;
                }
                store(codes + k, w < 0 ? 7 - code : 8 + code);
                along = fma(size, level, along), squares = fma(level, level, squares);
            }
            float ratio = sum_lanes(along) / sum_lanes(squares), step = ratio / inverse;
            if (float fit = step / widest * (step / widest) * sum_lanes(squares); fit > best_fit) {
                best_fit = fit, steps[column] = step;
                std::memcpy(best, codes, sizeof best);
            }
        }
        for (int k = 0; k < BLOCK / 2; k++) nibbles[k / 4][column][k % 4] = best[k] | best[k + BLOCK / 2] << 4;
    }
};

template <class Use>
auto with_weights(Format format, Use use) {
    switch (format) {
        case Format::float32: return use(static_cast<FloatWeights<float>*>(nullptr));
        case Format::bfloat16: return use(static_cast<FloatWeights<BFloat16>*>(nullptr));
        case Format::float16: return use(static_cast<FloatWeights<Float16>*>(nullptr));
        case Format::int8: return use(static_cast<Int8Weights*>(nullptr));
        default: return use(static_cast<Int4Weights*>(nullptr));
    }
}

}  // namespace ISA
