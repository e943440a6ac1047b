// A linear layer, with the norm before it and the bias, gate and residual after it.
#pragma once

#include "threads.h"
#include "weights.h"

namespace ISA {

class Linear {
    static constexpr int GROUP_ROWS = 192;  // their sums stay in L1, and their inputs in L2
    static constexpr int AHEAD_BYTES = 4096;

    Format format;
    int outputs, inputs;
    bool gated;  // then a panel is half gates, and half the up projections that they multiply
    Norm norm;
    int blocks = ceil_div(inputs, BLOCK), panel_outputs = gated ? PANEL / 2 : PANEL;
    int panels = ceil_div(outputs, panel_outputs);
    std::vector<float> scales = std::vector<float>(panels * PANEL), biases = scales;

  public:
    void* memory = nullptr;  // `bytes()` of zeros, which the caller owns

    Linear(Format format, int outputs, int inputs, bool gated, Norm norm)
        : format(format), outputs(outputs), inputs(inputs), gated(gated), norm(norm) {}

    int64_t bytes() const {
        return int64_t(panels) * blocks * with_weights(format, [](auto* type) { return sizeof *type; });
    }

    // `weights` is [count][inputs]. The rows of a gated layer are its gates, then its up projections.
    void set_rows(const int64_t* rows, int count, const float* weights, const float* bias) {
        Tasks tasks(count);
#pragma omp parallel num_threads(thread_count) if (count > PANEL)
        tasks.each([&](int i) {
            static thread_local Scratch scratch;
            float* padded = scratch.take<float>(blocks * BLOCK);
            std::fill(std::copy_n(weights + int64_t(i) * inputs, inputs, padded), padded + blocks * BLOCK, 0);
            int output = rows[i] % outputs, panel = output / panel_outputs;
            int column = output % panel_outputs + rows[i] / outputs * panel_outputs;
            scales[panel * PANEL + column] = with_weights(format, [&]<class W>(W*) {
                return W::set(static_cast<W*>(memory) + int64_t(panel) * blocks, column, padded, blocks * BLOCK);
            });
            if (bias) biases[panel * PANEL + column] = bias[i];
        });
    }

    void run(const float* x, int rows, float* out, bool add) const {
        if (rows) with_weights(format, [&]<class W>(W*) { run(static_cast<const W*>(memory), x, rows, out, add); });
    }

  private:
    template <class W>
    void run(const W* weights, const float* x, int rows, float* out, bool add) const {
        constexpr bool bytes = std::is_same_v<W, Int8Weights> || std::is_same_v<W, Int4Weights>;
        using Input = std::conditional_t<bytes, ByteBlock, Floats[BLOCK_VECTORS]>;
        static thread_local Scratch scratch;
        Strided<Input> ready{scratch.take<Input>(int64_t(blocks) * rows), rows};  // [blocks][rows]
        int groups = ceil_div(rows, GROUP_ROWS), group_rows = ceil_div(rows, groups);
        bool few = rows <= 2;  // quicker to do at once than to share
        if (few)
            for (int row = 0; row < rows; row++) prepare(x + int64_t(row) * inputs, ready.from(0, row));
        Tasks inputs_left(rows), panels_left(groups * panels);
#pragma omp parallel num_threads(thread_count)
        {
            if (!few) {
                inputs_left.each([&](int row) { prepare(x + int64_t(row) * inputs, ready.from(0, row)); });
#pragma omp barrier
            }
            panels_left.each([&](int task) {
                int panel = task % panels, first = task / panels * group_rows, count = std::min(group_rows, rows - first);
                alignas(64) float sums[GROUP_ROWS * PANEL];
                std::fill_n(sums, count * PANEL, 0);
                multiply(weights + int64_t(panel) * blocks, ready.from(0, first), count, sums);
                finish(sums, panel, count, out + int64_t(first) * outputs, add);
            });
        }
    }

    template <class Input>
    void prepare(const float* x, Strided<Input> ready) const {
        float factor = norm.factor(x, inputs);
        for (int b = 0; b < blocks; b++) {
            Floats block[BLOCK_VECTORS];
            UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) block[v] = norm.at(x, b * BLOCK + v * LANES, inputs, factor);
            if constexpr (std::is_same_v<Input, ByteBlock>) ready[b]->quantize(block);
            else std::memcpy(ready[b], block, sizeof block);
        }
    }

    template <class T>
    void multiply(const FloatWeights<T>* w, Strided<Floats[BLOCK_VECTORS]> x, int rows, float* sums) const {
        alignas(64) float wide[BLOCK * PANEL];
        for (int b = 0; b < blocks; b++) {
            for (int i = 0; i < BLOCK * PANEL; i += LANES) store(wide + i, widen(w[b].values[0] + i));
            Strided<float> block{reinterpret_cast<float*>(x[b]), BLOCK};
            float_product({sums, PANEL}, block, {wide, PANEL}, rows, BLOCK, true, w + b + 2, sizeof *w);
        }
    }

    template <class W>
    void multiply(const W* w, Strided<ByteBlock> x, int rows, float* sums) const {
        constexpr bool stepped = std::is_same_v<W, Int4Weights>;
        int stride = ceil_div(sizeof *w, byte_prefetches(rows));
        alignas(64) Int8Weights unpacked;
        for (int b = 0; b < blocks; b++) {
            Prefetch ahead{reinterpret_cast<const char*>(w + b) + AHEAD_BYTES, stride};
            const Int8Weights* block = &unpacked;
            const BFloat16* steps = nullptr;
            if constexpr (stepped) w[b].unpack(unpacked), steps = w[b].steps;
            else block = w + b;
            each_tile<BYTE_ROWS>(rows, [&](auto height, int row) __attribute__((always_inline)) {
                for (int column = 0; column < PANEL; column += TILE_WIDTH)
                    byte_tile<height, stepped>(sums + row * PANEL + column, x[b] + row, block->values[0][column],
                                               stepped ? steps + column : nullptr, ahead);
            });
        }
    }

    void finish(const float* sums, int panel, int rows, float* out, bool add) const {
        const float *scale = &scales[panel * PANEL], *bias = &biases[panel * PANEL];
        for (int row = 0; row < rows; row++)
            for (int column = 0; column < panel_outputs; column += LANES) {
                auto result = [&](int c) { return fma(load(sums + row * PANEL + c), load(scale + c), load(bias + c)); };
                Floats y = gated ? silu(result(column)) * result(column + panel_outputs) : result(column);
                int output = panel * panel_outputs + column;
                float* to = out + int64_t(row) * outputs + output;
                store_some(to, add ? y + load_some(to, outputs - output) : y, outputs - output);
            }
    }
};

}  // namespace ISA
