// How weights lie in memory. A panel has a block for every BLOCK inputs, and a block has a piece in each of STREAMS
// arrays, which are read front to back, panel after panel.
#pragma once

#include "tiles.h"

namespace ISA {

// `set` writes one output's weights into a panel's [streams][blocks]. It may overwrite them, and returns the output's scale.

template <class T>
struct FloatWeights {
    T values[PIECE][PANEL];

    INLINE static void widen_block(Strided<FloatWeights> pieces, Strip* wide) {
        for (int k = 0; k < PIECE; k++)
            UNROLL for (int s = 0; s < STREAMS; s++)
                UNROLL for (int c = 0; c < PANEL; c += LANES) store(wide[s * PIECE + k] + c, widen(pieces[s]->values[k] + c));
    }

    static float set(Strided<FloatWeights> pieces, int column, float* weights, int width) {
        for (int k = 0; k < width; k++) pieces[k % BLOCK / PIECE][k / BLOCK].values[k % PIECE][column] = T(weights[k]);
        return 1;
    }
};

// Weights that a checkpoint stored as MXFP4 keep their values. They were rounded without a rotation, so they are
// widened for the float products. Each output has a power of two for every GROUP inputs, which two pieces hold.
struct Mxfp4Weights {
    uint32_t nibbles[PIECE / 8][PANEL];  // eight inputs in a word, the first in the low bits
    BFloat16 steps[PANEL / 2];

    static constexpr int GROUP = 2 * PIECE, TOP = 12;
    // In steps, plus TOP. The first is 0, so a look-up leaves the upper bytes of a word empty.
    static constexpr uint8_t LEVELS[16] = {0, 4, 6, 8, 9, 10, 11, 12, 13, 14, 15, 16, 18, 20, 24, 24};
    static_assert(GROUP == 32 && LANES <= PANEL / 2);

    INLINE static BFloat16* step_of(Strided<Mxfp4Weights> block, int piece, int column) {
        return block[piece / 2 * 2 + column / (PANEL / 2)]->steps + column % (PANEL / 2);
    }

    INLINE static void widen_block(Strided<Mxfp4Weights> block, Strip* wide) {
        for (int s = 0; s < STREAMS; s++)
            UNROLL for (int c = 0; c < PANEL; c += LANES) {
                Floats step = widen(step_of(block, s, c)), lowest = step * -float(TOP);
                UNROLL for (int k = 0; k < PIECE; k++) {
                    Ints codes = load<Ints>(block[s]->nibbles[k / 8] + c) >> k % 8 * 4 & 15;
                    store(wide[s * PIECE + k] + c, fma(to_floats(Ints(look_up(LEVELS, Bytes(codes)))), step, lowest));
                }
            }
    }

    // A group's largest weight is given the level 8 or 12, which leaves each of the others on a level too.
    static float set(Strided<Mxfp4Weights> pieces, int column, float* weights, int width) {
        static constexpr auto CODES = [] {
            std::array<uint8_t, 2 * TOP + 1> codes{};
            for (int code = 0; code < 15; code++) codes[LEVELS[code]] = code;
            return codes;
        }();
        for (int first = 0; first < width; first += GROUP) {
            float largest = 0;
            for (int k = first; k < first + GROUP; k++) largest = std::max(largest, std::abs(weights[k]));
            int exponent = std::clamp(std::ilogb(largest), -123, 127) - 3;
            float inverse = std::ldexp(1.0f, -exponent);
            Strided<Mxfp4Weights> block = pieces.from(0, first / BLOCK);
            *step_of(block, first % BLOCK / PIECE, column) = std::ldexp(1.0f, exponent);
            for (int k = first; k < first + GROUP; k += 8) {
                uint32_t word = 0;
                for (int i = 0; i < 8; i++) word |= uint32_t(CODES[std::clamp(int(weights[k + i] * inverse), -TOP, TOP) + TOP]) << 4 * i;
                block[k % BLOCK / PIECE]->nibbles[k % PIECE / 8][column] = word;
            }
        }
        return 1;
    }
};

// Rotated, with one scale for each output.
struct Int8Weights : BytePiece {
    static float set(Strided<Int8Weights> pieces, int column, float* weights, int width) {
        hadamard(weights, width);
        float step = short_step(weights, width, byte_step(weights, width), WEIGHT_LENGTH);
        for (int b = 0; b < width / BLOCK; b++) {
            uint8_t bytes[BLOCK];
            UNROLL for (int k = 0; k < BLOCK; k += LANES) store_bytes(bytes + k, nearest(load(weights + b * BLOCK + k) * (1 / step)) + 128);
            UNROLL for (int k = 0; k < BLOCK; k += 4) std::memcpy(pieces[k / PIECE][b].values[k % PIECE / 4][column], bytes + k, 4);
        }
        return step;
    }
};

// Rotated weights are close to normal, so the 16 levels are Lloyd and Max's for a normal variable, not evenly spaced.
// Each output has a scale in each block.
struct Int4Weights {
    uint8_t nibbles[PIECE / 8][PANEL][4];  // the low ones hold the first half of the piece
    BFloat16 steps[PANEL / STREAMS];

    static constexpr uint8_t LEVELS[16] = {77, 90, 98, 105, 111, 116, 121, 126, 130, 135, 140, 145, 151, 158, 166, 179};
    static constexpr int TOP = LEVELS[15] - 128;
    static_assert(4 * TOP <= WEIGHT_LENGTH);

    INLINE void unpack(BytePiece& out) const {
        auto from = &nibbles[0][0][0];
        auto to = &out.values[0][0][0];
        UNROLL for (size_t i = 0; i < sizeof nibbles; i += sizeof(Bytes)) {
            Ints both = load<Ints>(from + i);
            store(to + i, look_up(LEVELS, Bytes(both) & 15));
            store(to + i + sizeof nibbles, look_up(LEVELS, Bytes(both >> 4) & 15));
        }
    }

    static float set(Strided<Int4Weights> pieces, int column, float* weights, int width) {
        hadamard(weights, width);
        for (int k = 0; k < width; k += BLOCK) set_block(pieces.from(0, k / BLOCK), column, weights + k);
        return 1;
    }

  private:
    // Tries scales around the one that fits the largest weight, and keeps the one with the least squared error.
    static void set_block(Strided<Int4Weights> pieces, int column, const float* weights) {
        float widest = byte_step(weights, BLOCK) * 127 / TOP, best_fit = -1;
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
                best_fit = fit, pieces[column / (PANEL / STREAMS)]->steps[column % (PANEL / STREAMS)] = step;
                std::memcpy(best, codes, sizeof best);
            }
        }
        for (int k = 0; k < BLOCK; k++)
            if (k % PIECE < PIECE / 2)
                pieces[k / PIECE]->nibbles[k % PIECE / 4][column][k % 4] = best[k] | best[k + PIECE / 2] << 4;
    }
};

// Rotated, on evenly spaced levels of 5 or 6 bits, for weights that were rounded to a bit less before. Each output has
// a scale in each block.
template <int Bits>
struct NarrowWeights {
    static constexpr int SIZE = sizeof(BytePiece), HIGH_BITS = Bits - 4, HIGHS = SIZE * HIGH_BITS / 8, TOP = 1 << (Bits - 1);
    static_assert(4 * TOP <= WEIGHT_LENGTH);

    // Byte i of the unpacked piece lies at i % sizeof of each array, above the bytes that come before it there.
    uint8_t nibbles[SIZE / 2], highs[HIGHS];
    BFloat16 steps[PANEL / STREAMS];

    INLINE void unpack(BytePiece& out) const {
        UNROLL for (int i = 0; i < SIZE; i += sizeof(Bytes)) {
            Ints low = load<Ints>(nibbles + i % (SIZE / 2)) >> i / (SIZE / 2) * 4, high = load<Ints>(highs + i % HIGHS);
            int shift = i / HIGHS * HIGH_BITS;
            high = shift < 4 ? high << (4 - shift) : high >> (shift - 4);
            store(&out.values[0][0][0] + i, ((Bytes(low) & 15) | (Bytes(high) & uint8_t(2 * TOP - 16))) + uint8_t(128 - TOP));
        }
    }

    static float set(Strided<NarrowWeights> pieces, int column, float* weights, int width) {
        hadamard(weights, width);
        for (int k = 0; k < width; k += BLOCK) set_block(pieces.from(0, k / BLOCK), column, weights + k);
        return 1;
    }

  private:
    INLINE static Ints levels(Floats weights, float step) {
        Floats scaled = weights * (1 / step), least = splat(-float(TOP)), most = splat(TOP - 1.0f);
        return nearest(scaled < least ? least : scaled > most ? most : scaled);
    }

    // Tries scales around the one that fits the largest weight, and keeps the one with the least squared error.
    static void set_block(Strided<NarrowWeights> pieces, int column, const float* weights) {
        float largest = byte_step(weights, BLOCK) * 127, least_error = INFINITY, best = 1;
        for (int trial = 0; trial < 8; trial++) {
            BFloat16 rounded = largest / (TOP - 1 + trial / 2 * 0.5f) * (trial % 2 ? -1 : 1);
            float step = std::bit_cast<float>(uint32_t(rounded.bits) << 16);
            Floats errors{};
            for (int k = 0; k < BLOCK; k += LANES) {
                Floats w = load(weights + k), error = w - to_floats(levels(w, step)) * step;
                errors = fma(error, error, errors);
            }
            if (float error = sum_lanes(errors); error < least_error) least_error = error, best = step;
        }
        pieces[column / (PANEL / STREAMS)]->steps[column % (PANEL / STREAMS)] = best;
        int32_t codes[BLOCK];
        for (int k = 0; k < BLOCK; k += LANES) store(codes + k, levels(load(weights + k), best) + TOP);
        for (int k = 0; k < BLOCK; k++) {
            NarrowWeights& piece = *pieces[k / PIECE];
            int i = (k % PIECE / 4 * PANEL + column) * 4 + k % 4;
            put(piece.nibbles[i % (SIZE / 2)], codes[k], 4, i / (SIZE / 2));
            put(piece.highs[i % HIGHS], codes[k] >> 4, HIGH_BITS, i / HIGHS);
        }
    }

    INLINE static void put(uint8_t& byte, int value, int bits, int field) {
        int mask = ((1 << bits) - 1) << field * bits;
        byte = (byte & ~mask) | (value << field * bits & mask);
    }
};

template <class Use>
auto with_weights(Format format, Use use) {
    switch (format) {
        case Format::float32: return use(static_cast<FloatWeights<float>*>(nullptr));
        case Format::bfloat16: return use(static_cast<FloatWeights<BFloat16>*>(nullptr));
        case Format::float16: return use(static_cast<FloatWeights<Float16>*>(nullptr));
        case Format::int8: return use(static_cast<Int8Weights*>(nullptr));
        case Format::int6: return use(static_cast<NarrowWeights<6>*>(nullptr));
        case Format::int5: return use(static_cast<NarrowWeights<5>*>(nullptr));
        case Format::mxfp4: return use(static_cast<Mxfp4Weights*>(nullptr));
        default: return use(static_cast<Int4Weights*>(nullptr));
    }
}

}  // namespace ISA
