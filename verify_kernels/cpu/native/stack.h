// Decoder layers. See Block and Stack in interface.py.
#pragma once

#include "attention.h"
#include "linear.h"

namespace ISA {

struct Block {
    const Linear& qkv;
    const Attention& attention;
    const Linear &out, &gate_up, &down;

    void run(const float* x, float* residual, const Batch& batch, const Block* next) const {
        static thread_local Scratch projected_scratch, attended_scratch;
        int64_t rows = batch.rows();
        float* projected = projected_scratch.take<float>(rows * std::max(qkv.width(), gate_up.width()));
        float* attended = attended_scratch.take<float>(rows * attention.heads * attention.cache.head_dim);
        qkv.run(x, rows, projected, false, &out);
        attention.run(projected, batch, attended);
        out.run(attended, rows, residual, true, &gate_up);
        gate_up.run(residual, rows, projected, false, &down);
        down.run(projected, rows, residual, true, next ? &next->qkv : nullptr);
    }
};

struct Stack {
    std::vector<Block> blocks;

    using Taps = std::vector<std::tuple<size_t, uintptr_t>>;  // a block, and where the residual before it is copied

    void run(const float* x, float* residual, const Batch& batch, const Taps& taps) const {
        for (size_t i = 0; i < blocks.size(); i++) {
            for (auto [tap, copy] : taps)
                if (tap == i) std::copy_n(residual, int64_t(batch.rows()) * blocks[i].out.width(), reinterpret_cast<float*>(copy));
            blocks[i].run(x, residual, batch, i + 1 < blocks.size() ? &blocks[i + 1] : nullptr);
        }
    }
};

}  // namespace ISA
