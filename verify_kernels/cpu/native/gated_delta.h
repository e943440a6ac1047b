// The gated delta rule, with the convolution before it and the gated norm after it. See GatedDeltaSpec in interface.py.
//
// Every row, in a prompt, a tree or a commit, goes through the same `advance`, so its bits depend only on its ancestors.
#pragma once

#include "batch.h"

namespace ISA {

struct GatedDelta {
    int key_heads, heads, key_dim, value_dim, conv_width;  // both sizes are multiples of 16, up to MAX_HEAD_DIM
    const float *conv, *decay_rates, *dt_bias;
    Norm norm;
    float *states, *drafted;  // [slots][heads][state_size()], and [drafted_rows][inputs()]
    int drafted_rows;

    int width() const { return heads * value_dim; }

    void run(const float* x, const Batch& batch, float* out) const {
        for (int64_t row = 0; row < batch.rows(); row++)
            if (batch.branches[row] != 1) std::copy_n(x + row * inputs(), inputs(), drafted + row % drafted_rows * inputs());
        each_head(batch, [&](int sequence, int head, float* state) {
            int64_t row = batch.row_starts[sequence], end = batch.row_starts[sequence + 1];
            if (row < end && batch.trunks[row] == 0) std::fill_n(state, state_size(), 0);
            for (; row < end && batch.branches[row] == 1; row++) advance(state, state, head, x + row * inputs(), out + row * width());
            if (row == end) return;
            int64_t root = row - 1, depth = *std::max_element(&batch.positions[root], &batch.positions[end - 1] + 1) - batch.positions[root];
            static thread_local Scratch scratch;
            auto descend = [&](auto& descend, int64_t parent, const float* from, float* to) -> void {
                for (int64_t child = parent + 1; child < end; child++)
                    if (batch.branches[child] == (batch.branches[parent] | uint64_t(1) << (child - root))) {
                        advance(from, to, head, x + child * inputs(), out + child * width());
                        descend(descend, child, to, to + state_size());
                    }
            };
            descend(descend, root, state, scratch.take<float>(depth * state_size()));
        });
    }

    void commit(const Batch& batch, const std::vector<int64_t>& paths) const {
        each_head(batch, [&](int sequence, int head, float* state) {
            for (uint64_t nodes = paths[sequence] & ~int64_t(1); nodes; nodes &= nodes - 1) {
                int64_t row = batch.row_starts[sequence] + std::countr_zero(nodes);
                advance(state, state, head, drafted + row % drafted_rows * inputs(), nullptr);
            }
        });
    }

  private:
    int channels() const { return 2 * key_heads * key_dim + width(); }
    int inputs() const { return channels() + width() + 2 * heads; }
    int head_channels() const { return 2 * key_dim + value_dim; }
    int64_t state_size() const { return key_dim * value_dim + (conv_width - 1) * head_channels(); }

    template <class Work>
    void each_head(const Batch& batch, const Work& work) const {
        in_parallel(batch.state_slots.size() * heads, [&](int task) {
            work(task / heads, task % heads, states + (batch.state_slots[task / heads] * heads + task % heads) * state_size());
        });
    }

    // `count` channels from `channel` on. `from` and `to` hold their last inputs, the oldest first, and may be the same.
    void convolve(const float* x, int channel, int count, const float* from, float* to, float* out) const {
        for (int c = 0; c < count; c += LANES) {
            Floats sum{};
            for (int tap = 0; tap < conv_width; tap++) {
                Floats input = load(tap + 1 < conv_width ? from + tap * head_channels() + c : x + channel + c);
                sum = fma(input, load(conv + tap * channels() + channel + c), sum);
                if (tap) store(to + (tap - 1) * head_channels() + c, input);
            }
            store(out + c, times_sigmoid(sum, sum));
        }
    }

    void set_length(float* vector, float length) const {
        Floats squares{};
        for (int d = 0; d < key_dim; d += LANES) squares = fma(load(vector + d), load(vector + d), squares);
        float factor = length / std::sqrt(sum_lanes(squares) + 1e-6f);
        for (int d = 0; d < key_dim; d++) vector[d] *= factor;
    }

    // One head's state after one more row, and its part of the row's result unless `out` is null.
    void advance(const float* from, float* to, int head, const float* x, float* out) const {
        alignas(64) float q[MAX_HEAD_DIM], k[MAX_HEAD_DIM], v[MAX_HEAD_DIM];
        int key_channel = head / (heads / key_heads) * key_dim, keys = key_heads * key_dim, past = key_dim * value_dim;
        convolve(x, key_channel, key_dim, from + past, to + past, q);
        convolve(x, keys + key_channel, key_dim, from + past + key_dim, to + past + key_dim, k);
        convolve(x, 2 * keys + head * value_dim, value_dim, from + past + 2 * key_dim, to + past + 2 * key_dim, v);
        set_length(q, 1 / std::sqrt(float(key_dim))), set_length(k, 1);
        const float *gate = x + channels() + head * value_dim, *scalars = x + channels() + width() + head;
        float beta = 1 / (1 + std::exp(-scalars[0])), dt = scalars[heads] + dt_bias[head];
        float log_decay = -decay_rates[head] * (dt > 20 ? dt : std::log1p(std::exp(dt)));
        float decay = log_decay < -40 ? 0 : std::exp(log_decay);  // or slow denormals would follow
        int column = 0;
        for (; column + 4 * LANES <= value_dim; column += 4 * LANES) update<4>(from + column, to + column, q, k, v + column, decay, beta);
        for (; column < value_dim; column += LANES) update<1>(from + column, to + column, q, k, v + column, decay, beta);
        if (!out) return;
        float factor = norm.factor(v, value_dim);
        for (int d = 0; d < value_dim; d += LANES)
            store(out + head * value_dim + d, norm.at(v, d, value_dim, factor) * times_sigmoid(load(gate + d), load(gate + d)));
    }

    // Some columns of the state. What the query reads from them replaces their values.
    template <int Vectors>
    INLINE void update(const float* from, float* to, const float* q, const float* k, float* v, float decay, float beta) const {
        Floats delta[Vectors] = {}, read[Vectors] = {};
        for (int d = 0; d < key_dim; d++)
            UNROLL for (int i = 0; i < Vectors; i++) delta[i] = fma(load(from + d * value_dim + i * LANES), splat(k[d]), delta[i]);
        UNROLL for (int i = 0; i < Vectors; i++) delta[i] = (load(v + i * LANES) - delta[i] * decay) * beta;
        for (int d = 0; d < key_dim; d++)
            UNROLL for (int i = 0; i < Vectors; i++) {
                Floats cell = fma(delta[i], splat(k[d]), load(from + d * value_dim + i * LANES) * decay);
                store(to + d * value_dim + i * LANES, cell);
                read[i] = fma(cell, splat(q[d]), read[i]);
            }
        UNROLL for (int i = 0; i < Vectors; i++) store(v + i * LANES, read[i]);
    }
};

}  // namespace ISA
