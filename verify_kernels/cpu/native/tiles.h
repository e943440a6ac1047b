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
        int height = ceil_div(rows - row, left);
        [&]<int... H>(std::integer_sequence<int, H...>) __attribute__((always_inline)) {
            (void)((height == H + 1 && (tile(std::integral_constant<int, H + 1>{}, row), true)) || ...);
        }(std::make_integer_sequence<int, MaxRows>{});
        row += height;
    }
}

// Asks for memory at an even pace while tiles compute, so that reading weights overlaps with using them.
struct Prefetch {
    const char* at;
    int stride;

    INLINE void next() {
        __builtin_prefetch(at, 0, 2);
        at += stride;
    }
};

template <class T>
struct Strided {
    T* at;
    int64_t stride;

    INLINE T* operator[](int64_t row) const { return at + row * stride; }
    INLINE Strided from(int64_t row, int column) const { return {at + row * stride + column, stride}; }
};

template <int Rows>
[[gnu::noinline]] void float_tile(Strided<float> out, Strided<float> x, Strided<float> w, int depth, bool add,
                                  Prefetch ahead) {
    Floats sums[Rows][TILE_VECTORS];
    UNROLL for (int r = 0; r < Rows; r++)
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) sums[r][v] = add ? load(out[r] + v * LANES) : Floats{};
    for (int k = 0; k < depth; k++) {
        Floats weights[TILE_VECTORS];
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) weights[v] = load(w[k] + v * LANES);
        ahead.next();
        UNROLL for (int r = 0; r < Rows; r++) {
            Floats input = splat(x[r][k]);
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) sums[r][v] = fma(input, weights[v], sums[r][v]);
        }
    }
    UNROLL for (int r = 0; r < Rows; r++)
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) store(out[r] + v * LANES, sums[r][v]);
}

// out[rows][PANEL] (+)= x[rows][depth] @ w[depth][PANEL], while fetching `next_bytes` from `next`.
INLINE void float_product(Strided<float> out, Strided<float> x, Strided<float> w, int rows, int depth, bool add,
                          const void* next, int next_bytes) {
    int steps = ceil_div(rows, FLOAT_ROWS) * (PANEL / TILE_WIDTH) * depth;
    Prefetch ahead{static_cast<const char*>(next), int(ceil_div(next_bytes, steps))};
    each_tile<FLOAT_ROWS>(rows, [&](auto height, int row) {
        for (int column = 0; column < PANEL; column += TILE_WIDTH) {
            float_tile<height>(out.from(row, column), x.from(row, 0), w.from(0, column), depth, add, ahead);
            ahead.at += depth * ahead.stride;
        }
    });
}

// `w` is [BLOCK / 4][PANEL][4]. If Stepped, `steps` holds a scale for each output.
template <int Rows, bool Stepped>
INLINE void byte_tile(float* out, const ByteBlock* x, const uint8_t* w, const BFloat16* steps, Prefetch& ahead) {
    Ints sums[Rows][TILE_VECTORS];
    UNROLL for (int r = 0; r < Rows; r++)
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) sums[r][v] = DOT_BIAS ? splat(x[r].start) : Ints{};
    _Pragma("GCC unroll 1") for (int k = 0; k < BLOCK; k += 4) {
        Bytes weights[TILE_VECTORS];
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) weights[v] = load<Bytes>(w + k * PANEL + v * 4 * LANES);
        ahead.next(), ahead.next();
        UNROLL for (int r = 0; r < Rows; r++) {
            Ints inputs = splat(load<int32_t>(x[r].values + k));
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) sums[r][v] = dot(sums[r][v], weights[v], inputs);
        }
    }
    UNROLL for (int r = 0; r < Rows; r++)
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
            Floats sum = to_floats(sums[r][v]);
            if constexpr (Stepped) sum *= widen(steps + v * LANES);
            float* to = out + r * PANEL + v * LANES;
            store(to, fma(sum, splat(x[r].step), load(to)));
        }
}

// How often `byte_tile` asks for memory, over one block of a panel.
INLINE int byte_prefetches(int rows) { return ceil_div(rows, BYTE_ROWS) * (PANEL / TILE_WIDTH) * (BLOCK / 2); }

}  // namespace ISA
