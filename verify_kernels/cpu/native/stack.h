// A whole pass as one list of operations. See Stack in interface.py.
#pragma once

#include <variant>

#include "attention.h"
#include "experts.h"
#include "gated_delta.h"

namespace ISA {

// Operations come in chains, one for each sublayer. A chain's first reads the residual stream, each of the others reads
// the result before it, and the last adds its own to the stream.
class Stack {
  public:
    using Op = std::variant<const Linear*, const Attention*, const NormOp*, const Experts*, const GatedDelta*>;
    using Chain = std::vector<Op>;
    using AuxStates = std::vector<std::tuple<size_t, uintptr_t>>;  // a block, and where the residual before it is copied

    explicit Stack(const std::vector<std::vector<Chain>>& blocks) {
        for (auto& block : blocks) {
            block_starts.push_back(steps.size());
            for (auto& chain : block)
                for (size_t i = 0; i < chain.size(); i++) steps.push_back({chain[i], i + 1 == chain.size()});
        }
        const Linear* next = nullptr;
        for (auto step = steps.rbegin(); step != steps.rend(); step++) {
            step->next = next;
            if (auto linear = std::get_if<const Linear*>(&step->op)) next = *linear;
            if (auto experts = std::get_if<const Experts*>(&step->op)) next = (*experts)->router;
            int width = std::visit([](auto* op) { return op->width(); }, step->op);
            if (step->adds) residual_width = width;
            else widest = std::max(widest, width);
        }
    }

    // The first chain reads `x` in place of the residual stream.
    void run(const float* x, float* residual, const Batch& batch, const AuxStates& aux_states, const int64_t* lora_ids) const {
        static thread_local Scratch scratch[2];
        int64_t rows = batch.rows();
        float* buffers[] = {scratch[0].take<float>(rows * widest), scratch[1].take<float>(rows * widest)};
        for (size_t i = 0; i < steps.size(); i++) {
            for (auto [block, copy] : aux_states)
                if (block_starts.at(block) == i) std::copy_n(residual, rows * residual_width, reinterpret_cast<float*>(copy));
            const Step& step = steps[i];
            float* out = step.adds ? residual : buffers[x == buffers[0]];
            std::visit([&]<class T>(const T* op) {
                if constexpr (std::is_same_v<T, Attention> || std::is_same_v<T, GatedDelta>) op->run(x, batch, out);
                else if constexpr (std::is_same_v<T, NormOp>) op->run(x, rows, out, step.adds);
                else op->run(x, rows, out, step.adds, lora_ids, step.next);
            }, step.op);
            x = out;
        }
    }

  private:
    struct Step {
        Op op;
        bool adds;
        const Linear* next = nullptr;  // whose weights idle threads read ahead
    };

    std::vector<Step> steps;
    std::vector<size_t> block_starts;
    int widest = 0, residual_width = 0;
};

}  // namespace ISA
