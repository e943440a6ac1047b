// Adapters' updates to a linear layer, B(Ax), from the input as it was before any rotation or rounding.
// Each sum has one order, so a row's bits do not depend on the other rows.
#pragma once

#include "threads.h"

namespace ISA {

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
    int rank = 0, inputs, window;  // the first two are padded to RANKS and HALF
    const char* a;                 // [rank][inputs]
    const char* b;                 // [panels][window][PANEL]
    const Window* windows;         // [panels][2]
    int item_bytes = with_type(format, [](auto* type) { return sizeof *type; });

    // h[Rows][rank] = x[Rows][inputs] @ A.T
    template <class T, int Rows>
    [[gnu::noinline]] void shrink(const float* x, float* h, int h_stride) const {
        const T* w = reinterpret_cast<const T*>(a);
        for (int r = 0; r < rank; r += RANKS, w += RANKS * inputs) {
            Floats sums[Rows][RANKS] = {};
            for (int k = 0; k < inputs; k += LANES) {
                __builtin_prefetch(w + RANKS * (inputs + k));
                UNROLL for (int i = 0; i < RANKS; i++) {
                    Floats weights = widen(w + i * inputs + k);
                    UNROLL for (int row = 0; row < Rows; row++) sums[row][i] = fma(load(x + row * inputs + k), weights, sums[row][i]);
                }
            }
            UNROLL for (int row = 0; row < Rows; row++)
                UNROLL for (int i = 0; i < RANKS; i++) h[row * h_stride + r + i] = sum_lanes(sums[row][i]);
        }
    }

    // out[Rows] += h[Rows] @ B.T, over one panel.
    template <class T, int Rows>
    [[gnu::noinline]] void expand(const float* h, int h_stride, int panel, Strip* out) const {
        const T* w = reinterpret_cast<const T*>(b) + int64_t(panel) * window * PANEL;
        const Window* own = windows + 2 * panel;
        if (!own[0].scale && !own[1].scale) return;
        const float* halves[] = {h + own[0].first, h + own[1].first};
        Floats sums[Rows][2 * HALF_VECTORS] = {};
        for (int r = 0; r < window; r++)
            UNROLL for (int v = 0; v < 2 * HALF_VECTORS; v++) {
                Floats weights = widen(w + r * PANEL + v * LANES);
                UNROLL for (int row = 0; row < Rows; row++)
                    sums[row][v] = fma(splat(halves[v / HALF_VECTORS][row * h_stride + r]), weights, sums[row][v]);
            }
        UNROLL for (int row = 0; row < Rows; row++)
            UNROLL for (int v = 0; v < 2 * HALF_VECTORS; v++) {
                float* to = out[row] + v * LANES;
                store(to, fma(sums[row][v], splat(own[v / HALF_VECTORS].scale), load(to)));
            }
    }
};

// The updates of one call to a layer. Neighbouring rows of one adapter form a tile, and read its weights once.
class LoraRows {
    struct Tile {
        const Lora* lora;
        int first, rows;
    };
    struct Stream {  // each panel asks for its own share
        const char* at;
        int64_t share_bytes;
    };

    std::vector<Tile> tiles;
    std::vector<Stream> streams;
    float* h = nullptr;  // [rows][h_stride]
    int h_stride = 0;

    template <class Use>
    static void with_tile(const Tile& tile, Use use) {
        with_type(tile.lora->format, [&](auto* type) { each_tile<Lora::ROWS>(tile.rows, [&](auto rows, int) { use(type, rows); }); });
    }

  public:
    // `loras` and `next`, which are the next layer's, go by id. No tile spans two groups of rows.
    LoraRows(const std::vector<Lora>& loras, const std::vector<Lora>* next, const int64_t* ids, int rows, int group_rows, int panels) {
        auto find = [](const std::vector<Lora>* all, uint64_t id) { return all && id < all->size() && (*all)[id].rank ? &(*all)[id] : nullptr; };
        for (int row = 0; ids && row < rows; row++) {
            const Lora* lora = find(&loras, ids[row]);
            if (!lora) continue;
            bool goes_on = row % group_rows && ids[row - 1] == ids[row];
            if (goes_on && tiles.back().rows < Lora::ROWS) tiles.back().rows++;
            else tiles.push_back({lora, row, 1});
            if (goes_on) continue;
            h_stride = std::max(h_stride, lora->rank);
            streams.push_back({lora->b, lora->window * PANEL * lora->item_bytes});
            if (const Lora* after = find(next, ids[row]))
                streams.push_back({after->a, round_up(ceil_div(int64_t(after->rank) * after->inputs * after->item_bytes, panels), 64)});
        }
        static thread_local Scratch scratch;
        if (h_stride) h = scratch.take<float>(int64_t(rows) * h_stride);
    }

    int size() const { return tiles.size(); }

    void shrink(int index, const float* x, int inputs, Norm norm) const {
        static thread_local Scratch scratch;
        const Tile& tile = tiles[index];
        float* normed = scratch.take<float>(tile.rows * tile.lora->inputs);
        for (int row = 0; row < tile.rows; row++) {
            const float* own = x + int64_t(tile.first + row) * inputs;
            float factor = norm.factor(own, inputs);
            for (int k = 0; k < tile.lora->inputs; k += LANES) store(normed + row * tile.lora->inputs + k, norm.at(own, k, inputs, factor));
        }
        with_tile(tile, [&]<class T>(T*, auto rows) { tile.lora->shrink<T, rows>(normed, h + int64_t(tile.first) * h_stride, h_stride); });
    }

    // Called for each block of a panel's product, so that this panel's B and the next layer's A arrive meanwhile.
    INLINE void prefetch(int panel, int block, int blocks) const {
        for (size_t i = block; i < streams.size(); i += blocks)
            for (int64_t at = 0; at < streams[i].share_bytes; at += 64)
                __builtin_prefetch(streams[i].at + panel * streams[i].share_bytes + at, 0, 2);
    }

    // Adds to `out`, which holds a panel of `count` rows from `first` on.
    void expand(int panel, int first, int count, Strip* out) const {
        for (const Tile& tile : tiles)
            if (tile.first >= first && tile.first < first + count)
                with_tile(tile, [&]<class T>(T*, auto rows) {
                    tile.lora->expand<T, rows>(h + int64_t(tile.first) * h_stride, h_stride, panel, out + tile.first - first);
                });
    }
};

}  // namespace ISA
