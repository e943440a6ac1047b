// The two register tiles that every product is made of. Each output is summed in the order of its inputs, so its
// bits do not depend on the tile's height or on its place in the tile.
#pragma once

#include "rows.h"

namespace ISA {

constexpr int PANEL = 32;  // outputs that are computed together
constexpr int TILE_WIDTH = TILE_VECTORS * LANES;

// Calls tile(height, first_row) with a constant height, over even shares of the rows.
template <int MaxRows, class Tile>
INLINE void each_tile(int rows, Tile tile) {
    for (int row = 0, left = ceil_div(rows, MaxRows); left; left--) {
        int height = left == 1 ? rows - row : (rows - row + left - 1) / left;
        [&]<int... H>(std::integer_sequence<int, H...>) __attribute__((always_inline)) {
            (void)((height == H + 1 && (tile(std::integral_constant<int, H + 1>{}, row), true)) || ...);
        }(std::make_integer_sequence<int, MaxRows>{});
        row += height;
    }
}

template <class T>
struct Strided {
    T* at;
    int64_t stride;

    INLINE T* operator[](int64_t row) const { return at + row * stride; }
    INLINE Strided from(int64_t row, int64_t column) const { return {at + row * stride + column, stride}; }
};

// A core reads memory a quarter faster from four places at once than from one.
constexpr int STREAMS = 4;

// Asks for memory at an even pace while tiles compute, so that reading it overlaps with using it. The streams start
// at `at`, and at `near`, `far` and `near + far` bytes from there.
struct Prefetch {
    const char* at;
    int64_t near, far;
    int stride;

    Prefetch(const void* at, int64_t near, int64_t far, int bytes, int calls)
        : at(static_cast<const char*>(at)), near(near), far(far), stride((bytes + calls - 1) / calls) {}

    INLINE void next() {
        UNROLL for (int s = 0; s < STREAMS; s++) __builtin_prefetch(at + s % 2 * near + s / 2 * far, 0, 3);
        at += stride;
    }
};

// Floats are kept in strips of [rows][PANEL], so that a tile's addresses are all constants.
using Strip = float[PANEL];

template <int Rows>
[[gnu::noinline]] void float_tile(Strip* out, const Strip* x, const Strip* w, int column, int depth, bool add,
                                  Prefetch& pace) {
    Prefetch ahead = pace;
    Floats sums[Rows][TILE_VECTORS];
    UNROLL for (int r = 0; r < Rows; r++)
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) sums[r][v] = add ? load(out[r] + column + v * LANES) : Floats{};
    _Pragma("GCC unroll 1") for (int quad = 0; quad < depth; quad += 4) {
        ahead.next();
        UNROLL for (int i = 0; i < 4; i++) {
            int k = quad + i;
            Floats weights[TILE_VECTORS];
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) weights[v] = load(w[k] + column + v * LANES);
            UNROLL for (int r = 0; r < Rows; r++) {
                Floats input = splat(x[r][k]);
                UNROLL for (int v = 0; v < TILE_VECTORS; v++) sums[r][v] = fma(input, weights[v], sums[r][v]);
            }
        }
    }
    UNROLL for (int r = 0; r < Rows; r++)
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) store(out[r] + column + v * LANES, sums[r][v]);
    pace.at = ahead.at;
}

// out[rows] (+)= x[rows][:depth] @ w[:depth], where depth is a multiple of 4, up to PANEL.
INLINE void float_product(Strip* out, const Strip* x, const Strip* w, int rows, int depth, bool add, Prefetch& ahead) {
    each_tile<FLOAT_ROWS>(rows, [&](auto height, int row) {
        for (int column = 0; column < PANEL; column += TILE_WIDTH)
            float_tile<height>(out + row, x + row, w, column, depth, add, ahead);
    });
}

INLINE int float_prefetches(int rows, int depth) { return ceil_div(rows, FLOAT_ROWS) * (PANEL / TILE_WIDTH) * depth / 4; }

// One stream's part of a block of weights.
constexpr int PIECE = BLOCK / STREAMS;
struct BytePiece {
    uint8_t values[PIECE / 4][PANEL][4];
};

// A pass over a whole panel's width asks for one block, a cache line at a time.
constexpr int PREFETCH_PIECES = TILE_WIDTH == PANEL ? 2 : 4;

// One run of inputs, from its first piece on. If Stepped, `steps` holds a scale for each output.
template <int Rows, bool Stepped>
INLINE void byte_run(Strip* out, const ByteBlock* x, int run, Strided<const BytePiece> w, int column,
                     const BFloat16* steps, Prefetch& ahead) {
    Ints sums[Rows][TILE_VECTORS];
    UNROLL for (int r = 0; r < Rows; r++)
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) sums[r][v] = DOT_BIAS ? splat_word(x[r].starts + run) : Ints{};
    _Pragma("GCC unroll 1") for (int quad = 0; quad < PIECE / 4; quad++)
        UNROLL for (int s = 0; s < RUN / PIECE; s++) {
            Bytes weights[TILE_VECTORS];
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) weights[v] = load<Bytes>(w[s]->values[quad][column + v * LANES]);
            if ((run * RUN / PIECE + s) % PREFETCH_PIECES == 0) ahead.next();
            UNROLL for (int r = 0; r < Rows; r++) {
                Ints inputs = splat_word(x[r].values + run * RUN + s * PIECE + quad * 4);
                UNROLL for (int v = 0; v < TILE_VECTORS; v++) sums[r][v] = dot(sums[r][v], weights[v], inputs);
            }
        }
    UNROLL for (int r = 0; r < Rows; r++) {
        Floats step = splat(x[r].steps[run]);
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
            Floats sum = to_floats(widen_sums(sums[r][v]));
            if constexpr (Stepped) sum *= widen(steps + column + v * LANES);
            float* to = out[r] + column + v * LANES;
            store(to, fma(sum, step, load(to)));
        }
    }
}

// out[Rows] += x[Rows] @ w, over one block of inputs.
template <int Rows, bool Stepped>
[[gnu::noinline]] void byte_tile(Strip* out, const ByteBlock* x, Strided<const BytePiece> w, const BFloat16* steps,
                                 Prefetch& pace) {
    Prefetch ahead = pace;
    _Pragma("GCC unroll 1") for (int column = 0; column < PANEL; column += TILE_WIDTH)
        UNROLL for (int run = 0; run < RUNS; run++) {
            asm("" : "+r"(x), "+r"(out) : : "memory");  // or GCC keeps every address and sum on the stack
            byte_run<Rows, Stepped>(out, x, run, w.from(run * RUN / PIECE, 0), column, steps, ahead);
        }
    pace.at = ahead.at;
}

INLINE int byte_prefetches(int rows) { return ceil_div(rows, BYTE_ROWS) * (PANEL / TILE_WIDTH) * (PIECE / PREFETCH_PIECES); }

}  // namespace ISA
