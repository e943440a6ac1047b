// Adapters' updates to a linear layer, B(Ax), from the input as it was before its rotation.
// Each sum has one order, so a row's bits do not depend on the other rows.
#pragma once

#include "threads.h"

namespace ISA {

// The products go a word at a time: one float, or for 8-bit weights two 16-bit integers, which halves the work.
INLINE Floats multiply_add(Floats sum, Floats w, Floats x) { return fma(x, w, sum); }
INLINE Ints multiply_add(Ints sum, Ints w, Ints x) { return dot_shorts(sum, w, x); }
INLINE Floats to_floats(Floats x) { return x; }

// Rounds floats to 16 bits in place, so that `terms` products with bytes fit a 32-bit sum. Returns the step.
inline float round_to_shorts(float* x, int width, int terms) {
    Ints top = Ints(splat(1e-30f));  // magnitudes have the order of their bits, and integers compare sooner
    for (int i = 0; i < width; i += LANES) {
        Ints size = Ints(abs(load(x + i)));
        top = top > size ? top : size;
    }
    float step = max_lanes(Floats(top)) / std::min<int>(INT16_MAX, INT32_MAX / 128 / terms);
    for (int i = 0; i < width; i += 2 * LANES)
        store_shorts(x + i / 2, nearest(load(x + i) * (1 / step)), nearest(load(x + i + LANES) * (1 / step)));
    return step;
}

// One adapter's. lora.py lays out its memory.
struct Lora {
    static constexpr int ROWS = FLOAT_ROWS / 3, RANKS = 4;  // of a tile
    static constexpr int HALF = PANEL / 2, HALF_VECTORS = HALF / LANES;

    // Half a panel of B. A joined layer's outputs each read only their own part of Ax.
    struct Window {
        int32_t first;
        float scale;
    };

    Format format;
    int rank = 0, inputs, window;  // the first two are padded to RANKS and PANEL; windows are counted in words
    const char* a;                 // [rank][inputs]
    const char* b;                 // [panels][window][PANEL] words
    const Window* windows;         // [panels][2]
    bool pairs = format == Format::int8;
    int word_bytes = format == Format::float32 ? 4 : 2, words = inputs >> pairs;

    // h[Rows][rank] = x[Rows][inputs] @ A.T
    template <class T, int Rows>
    [[gnu::noinline]] void shrink(const float* x, float* h, int h_stride) const {
        const T* w = reinterpret_cast<const T*>(a);
        using Words = decltype(widen(w));
        for (int r = 0; r < rank; r += RANKS, w += RANKS * words) {
            Words sums[Rows][RANKS] = {};
            for (int k = 0; k < words; k += LANES) {
                for (size_t at = 0; r + RANKS < rank && at < sizeof(T[RANKS * LANES]); at += 64)
                    __builtin_prefetch(reinterpret_cast<const char*>(w + RANKS * (words + k)) + at);
                UNROLL for (int i = 0; i < RANKS; i++) {
                    Words weights = widen(w + i * words + k);
                    UNROLL for (int row = 0; row < Rows; row++)
                        sums[row][i] = multiply_add(sums[row][i], weights, load<Words>(x + row * inputs + k));
                }
            }
            UNROLL for (int row = 0; row < Rows; row++)
                UNROLL for (int i = 0; i < RANKS; i++) h[row * h_stride + r + i] = sum_lanes(to_floats(sums[row][i]));
        }
    }

    // out[Rows] = bias + steps[Rows] * h[Rows] @ B.T, over one panel.
    template <class T, int Rows>
    [[gnu::noinline]] void expand(const float* h, int h_stride, const float* steps, int panel, const float* bias, Strip* out) const {
        const T* w = reinterpret_cast<const T*>(b) + int64_t(panel) * window * PANEL;
        using Words = decltype(widen(w));
        const Window* own = windows + 2 * panel;
        const float* halves[] = {h + own[0].first, h + own[1].first};
        Words sums[Rows][2 * HALF_VECTORS] = {};
        for (int r = 0, end = own[0].scale || own[1].scale ? window : 0; r < end; r++)
            UNROLL for (int v = 0; v < 2 * HALF_VECTORS; v++) {
                Words weights = widen(w + r * PANEL + v * LANES);
                UNROLL for (int row = 0; row < Rows; row++) {
                    Words input = Words(splat(load<int32_t>(halves[v / HALF_VECTORS] + row * h_stride + r)));
                    sums[row][v] = multiply_add(sums[row][v], weights, input);
                }
            }
        UNROLL for (int row = 0; row < Rows; row++)
            UNROLL for (int v = 0; v < 2 * HALF_VECTORS; v++) {
                Floats sum = to_floats(sums[row][v]) * splat(steps[row]);
                store(out[row] + v * LANES, fma(sum, splat(own[v / HALF_VECTORS].scale), load(bias + v * LANES)));
            }
    }
};

// The updates of one call to a layer. Neighbouring rows of one adapter form a tile, and read its weights once.
class LoraRows {
    struct Tile {
        const Lora* lora;
        int first, rows;
        float steps[Lora::ROWS];  // of its rows of `h`
    };

    std::vector<Tile> tiles;
    std::vector<const Lora*> used;  // one for each run of rows
    float* h = nullptr;  // [rows][h_stride]
    int h_stride = 0;

    template <class Use>
    static void with_tile(const Tile& tile, Use use) {
        with_type(tile.lora->format, [&]<class T>(T*) {
            using Word = std::conditional_t<std::is_same_v<T, int8_t>, BytePair, T>;
            each_tile<Lora::ROWS>(tile.rows, [&](auto rows, int) { use(static_cast<Word*>(nullptr), rows); });
        });
    }

  public:
    // `loras` go by id. No tile spans two groups of rows.
    LoraRows(const std::vector<Lora>& loras, const int64_t* ids, int rows, int group_rows) {
        for (int row = 0; ids && row < rows; row++) {
            if (size_t(ids[row]) >= loras.size() || !loras[ids[row]].rank) continue;
            const Lora* lora = &loras[ids[row]];
            bool goes_on = row % group_rows && ids[row - 1] == ids[row];
            if (goes_on && tiles.back().rows < Lora::ROWS) tiles.back().rows++;
            else tiles.push_back({lora, row, 1});
            if (!goes_on) used.push_back(lora);
            h_stride = std::max<int>(h_stride, round_up(lora->rank, PANEL));
        }
        static thread_local Scratch scratch;
        if (h_stride) h = scratch.take<float>(int64_t(rows) * h_stride);
    }

    int size() const { return tiles.size(); }

    void shrink(int index, const float* x, int inputs, Norm norm) {
        static thread_local Scratch scratch;
        Tile& tile = tiles[index];
        const Lora& lora = *tile.lora;
        for (int at = 0; at < Lora::RANKS * lora.words * lora.word_bytes; at += 64) __builtin_prefetch(lora.a + at);
        float *normed = scratch.take<float>(tile.rows * lora.inputs), *shrunk = h + int64_t(tile.first) * h_stride;
        for (int row = 0; row < tile.rows; row++) {
            const float* own = x + int64_t(tile.first + row) * inputs;
            float factor = norm.factor(own, inputs), *to = normed + row * lora.inputs;
            for (int k = 0; k < lora.inputs; k += LANES) store(to + k, norm.at(own, k, inputs, factor));
            tile.steps[row] = lora.pairs ? round_to_shorts(to, lora.inputs, lora.inputs / LANES) : 1;
        }
        std::fill_n(shrunk, tile.rows * h_stride, 0);
        with_tile(tile, [&]<class T>(T*, auto rows) { lora.shrink<T, rows>(normed, shrunk, h_stride); });
        for (int row = 0; lora.pairs && row < tile.rows; row++)
            tile.steps[row] *= round_to_shorts(shrunk + row * h_stride, h_stride, 2 * lora.window);
    }

    // Called for each block of a panel's product, so that the panel's B arrives meanwhile.
    INLINE void prefetch(int panel, int block, int blocks) const {
        for (size_t i = block; i < used.size(); i += blocks) {
            int64_t bytes = used[i]->window * PANEL * used[i]->word_bytes;
            for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(used[i]->b + panel * bytes + at);
            __builtin_prefetch(used[i]->windows + 2 * panel);
        }
    }

    // The bias with each row's update, for a panel of `count` rows from `first` on.
    void expand(int panel, int first, int count, const float* bias, Strip* out) const {
        auto tile = std::ranges::lower_bound(tiles, first, {}, &Tile::first);
        for (int row = 0; row < count;)
            if (tile == tiles.end() || tile->first != first + row) std::memcpy(out[row++], bias, sizeof(Strip));
            else {
                with_tile(*tile, [&]<class T>(T*, auto rows) {
                    tile->lora->expand<T, rows>(h + int64_t(tile->first) * h_stride, h_stride, tile->steps, panel, bias, out + row);
                });
                row += tile++->rows;
            }
    }
};

}  // namespace ISA
