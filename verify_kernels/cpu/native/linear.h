// A linear layer, with the norm before it and the bias, adapters, gate and residual after it.
#pragma once

#include "lora.h"
#include "weights.h"

namespace ISA {

class Linear {
    static constexpr int GROUP_ROWS = 192;  // their sums stay in L1, and their inputs in L2
    static constexpr int AHEAD_BYTES = 1024, AHEAD_ROWS = 12;

    Format format;
    int outputs, inputs;
    bool gated;  // then a panel is half gates, and half the up projections that they multiply
    Norm norm;
    Activation activation;
    int blocks = ceil_div(inputs, BLOCK), panel_outputs = gated ? PANEL / 2 : PANEL;
    int panels = ceil_div(outputs, panel_outputs);
    int64_t stream_pieces = int64_t(panels) * blocks | 1;  // odd, so that the streams fall in different cache sets

  public:
    std::vector<float> scales = std::vector<float>(panels * PANEL), biases = scales;
    void* memory = nullptr;  // `bytes()` of zeros, which the caller owns
    std::vector<Lora> loras;  // by id

    Linear(Format format, int outputs, int inputs, bool gated, Norm norm, Activation activation = {})
        : format(format), outputs(outputs), inputs(inputs), gated(gated), norm(norm), activation(activation) {}

    int width() const { return outputs; }

    int64_t bytes() const {
        return STREAMS * stream_pieces * with_weights(format, [](auto* type) { return sizeof *type; });
    }

    // `weights` is [count][inputs]. The rows of a gated layer are its gates, then its up projections.
    void set_rows(const int64_t* rows, int count, Format source, const void* weights, const float* bias) {
        in_parallel(count, [&](int i) {
            static thread_local Scratch scratch;
            float* padded = scratch.take<float>(blocks * BLOCK);
            with_type(source, [&]<class T>(T*) { widen_row(static_cast<const T*>(weights) + int64_t(i) * inputs, inputs, padded); });
            std::fill(padded + inputs, padded + blocks * BLOCK, 0);
            int output = rows[i] % outputs, panel = output / panel_outputs;
            int column = output % panel_outputs + rows[i] / outputs * panel_outputs;
            scales[panel * PANEL + column] = with_weights(format, [&]<class W>(W*) {
                return W::set(pieces<W>(panel), column, padded, blocks * BLOCK);
            });
            if (bias) biases[panel * PANEL + column] = bias[i];
        }, PANEL);
    }

    // `lora_ids` has each row's adapter, if any has one. `next` is the layer that will run after this one, if that is known.
    void run(const float* x, int rows, float* out, bool add, const int64_t* lora_ids = nullptr, const Linear* next = nullptr) const {
        if (rows) with_weights(format, [&]<class W>(W*) { run<W>(x, rows, out, add, lora_ids, next); });
    }

  private:
    template <class W>
    Strided<W> pieces(int panel) const {
        return {static_cast<W*>(memory) + int64_t(panel) * blocks, stream_pieces};
    }

    template <class W>
    void run(const float* x, int rows, float* out, bool add, const int64_t* lora_ids, const Linear* next) const {
        constexpr bool bytes = std::is_same_v<W, Int8Weights> || requires { &W::unpack; };
        using Input = std::conditional_t<bytes, ByteBlock, Strip>;
        static thread_local Scratch scratch;
        Strided<Input> ready{scratch.take<Input>(int64_t(blocks) * rows * (bytes ? 1 : BLOCK / PANEL)), rows};
        int groups = ceil_div(rows, GROUP_ROWS), group_rows = ceil_div(rows, groups);
        LoraRows updates(loras, lora_ids, rows, group_rows);
        in_parallel(updates.size() + rows, [&](int task) {
            if (int row = task - updates.size(); row < 0) updates.shrink(task, x, inputs, norm);
            else prepare(x + int64_t(row) * inputs, ready.from(0, row));
        }, 2);
        if (next) Team::get().read_ahead(next->memory, next->bytes());
        in_parallel(groups * panels, [&](int task) {
            int panel = task % panels, first = task / panels * group_rows, count = std::min(group_rows, rows - first);
            alignas(64) Strip sums[GROUP_ROWS], offsets[GROUP_ROWS];
            std::memset(sums, 0, count * sizeof(Strip));
            prefetch_finish(panel, count, out + int64_t(first) * outputs);
            multiply(pieces<W>(panel), ready.from(0, first), count, sums, updates, panel);
            Strided<const float> bias{&biases[panel * PANEL], 0};
            if (updates.size()) updates.expand(panel, first, count, bias.at, offsets), bias = {*offsets, PANEL};
            finish(sums, bias, panel, count, out + int64_t(first) * outputs, add);
        });
    }

    template <class Input>
    void prepare(const float* x, Strided<Input> ready) const {
        float factor = norm.factor(x, inputs);
        for (int b = 0; b < blocks; b++) {
            Floats block[BLOCK_VECTORS];
            UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) block[v] = norm.at(x, b * BLOCK + v * LANES, inputs, factor);
            if constexpr (std::is_same_v<Input, ByteBlock>) ready[b]->quantize(block);
            else UNROLL for (int i = 0; i < BLOCK; i += LANES) store(*ready[(b * BLOCK + i) / PANEL] + i % PANEL, block[i / LANES]);
        }
    }

    template <class W>
    INLINE Prefetch prefetch(const W* piece, int calls) const {
        int64_t gap = stream_pieces * sizeof(W);
        return {reinterpret_cast<const char*>(piece) + AHEAD_BYTES, gap, 2 * gap, sizeof(W), calls};
    }

    template <class W>
    void multiply(Strided<W> w, Strided<Strip> x, int rows, Strip* sums, const LoraRows& updates, int panel) const {
        alignas(64) Strip wide[BLOCK];
        for (int b = 0; b < blocks; b++) {
            updates.prefetch(panel, b, blocks);
            W::widen_block(w.from(0, b), wide);
            Prefetch ahead = prefetch(w[0] + b, float_prefetches(rows, BLOCK));
            for (int k = 0; k < BLOCK; k += PANEL) float_product(sums, x[(b * BLOCK + k) / PANEL], wide + k, rows, PANEL, true, ahead);
        }
    }

    template <class W>
    void multiply(Strided<W> w, Strided<ByteBlock> x, int rows, Strip* sums, const LoraRows& updates, int panel) const {
        constexpr bool stepped = !std::is_same_v<W, Int8Weights>;
        alignas(64) BytePiece unpacked[STREAMS];
        alignas(64) char steps[STREAMS][sizeof Int4Weights::steps];
        Prefetch ahead = prefetch(w[0], byte_prefetches(rows));
        for (int b = 0; b < blocks; b++) {
            updates.prefetch(panel, b, blocks);
            ahead.at = reinterpret_cast<const char*>(w[0] + b) + AHEAD_BYTES;
            Strided<const BytePiece> block{unpacked, 1};
            if constexpr (!stepped) block = {w[0] + b, w.stride};
            else UNROLL for (int s = 0; s < STREAMS; s++)
                w[s][b].unpack(unpacked[s]), std::memcpy(steps[s], w[s][b].steps, sizeof steps[s]);
            each_tile<BYTE_ROWS>(rows, [&](auto height, int row) __attribute__((always_inline)) {
                byte_tile<height, stepped>(sums + row, x[b] + row, block, reinterpret_cast<BFloat16*>(steps), ahead);
            });
        }
    }

    // The weights that stream by have evicted these since the last pass, and another core may hold the outputs.
    INLINE void prefetch_finish(int panel, int rows, float* out) const {
        for (int column = 0; column < PANEL; column += 16) {
            __builtin_prefetch(&scales[panel * PANEL + column]), __builtin_prefetch(&biases[panel * PANEL + column]);
            for (int row = 0; column < panel_outputs && row < std::min(rows, AHEAD_ROWS); row++)
                __builtin_prefetch(out + int64_t(row) * outputs + panel * panel_outputs + column, 1);
        }
    }

    void finish(const Strip* sums, Strided<const float> bias, int panel, int rows, float* out, bool add) const {
        const float* scale = &scales[panel * PANEL];
        for (int row = 0; row < rows; row++)
            for (int column = 0; column < panel_outputs; column += LANES) {
                auto result = [&](int c) { return fma(load(sums[row] + c), load(scale + c), load(bias[row] + c)); };
                Floats y = gated ? activation(result(column), result(column + panel_outputs)) : result(column);
                int output = panel * panel_outputs + column;
                float* to = out + int64_t(row) * outputs + output;
                if (row + AHEAD_ROWS < rows) __builtin_prefetch(to + int64_t(AHEAD_ROWS) * outputs, 1);
                store_some(to, add ? y + load_some(to, outputs - output) : y, outputs - output);
            }
    }
};

}  // namespace ISA
