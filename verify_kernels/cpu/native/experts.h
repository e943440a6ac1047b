// A mixture of experts. Each expert that some row wakes is read once, for all of its rows.
//
// A row adds up its experts in the order of their numbers, so its bits do not depend on the other rows.
#pragma once

#include <numeric>

#include "linear.h"

namespace ISA {

// See ExpertsSpec in interface.py.
struct Experts {
    const Linear* router;
    std::vector<const Linear*> gate_ups, downs;
    int routed, top_k;
    bool renormalize;

    int width() const { return downs[0]->width(); }

    void run(const float* x, int rows, float* out, bool add, const int64_t* lora_ids = nullptr, const Linear* next = nullptr) const {
        static thread_local Scratch scratch[2];
        int64_t hidden = width();
        float *buffer = scratch[0].take<float>(rows * hidden), *inner = scratch[1].take<float>(int64_t(rows) * gate_ups[0]->width());
        std::vector<std::vector<Route>> routes = route(x, rows, lora_ids);
        std::vector<int64_t> own_ids(lora_ids ? rows : 0);
        const int64_t* ids = lora_ids ? own_ids.data() : nullptr;
        auto next_awake = [&](size_t from) {
            while (from < routes.size() && routes[from].empty()) from++;
            return from;
        };
        if (!add) std::fill_n(out, rows * hidden, 0);
        for (size_t expert = next_awake(0), after; expert < routes.size(); expert = after) {
            const std::vector<Route>& own = routes[expert];
            after = next_awake(expert + 1);
            for (size_t i = 0; i < own.size(); i++) std::copy_n(x + own[i].row * hidden, hidden, buffer + i * hidden);
            for (size_t i = 0; ids && i < own.size(); i++) own_ids[i] = lora_ids[own[i].row];
            gate_ups[expert]->run(buffer, own.size(), inner, false, ids, downs[expert]);
            downs[expert]->run(inner, own.size(), buffer, false, ids, after < routes.size() ? gate_ups[after] : next);
            for (size_t i = 0; i < own.size(); i++)
                for (int c = 0; c < hidden; c++) out[own[i].row * hidden + c] += own[i].weight * buffer[i * hidden + c];
        }
    }

  private:
    struct Route {
        int row;
        float weight;
    };

    // Each expert's rows.
    std::vector<std::vector<Route>> route(const float* x, int rows, const int64_t* lora_ids) const {
        std::vector<std::vector<Route>> routes(downs.size());
        std::vector<float> all_logits(int64_t(rows) * router->width());
        std::vector<int> order(routed);
        router->run(x, rows, all_logits.data(), false, lora_ids);
        std::ranges::replace_if(all_logits, [](float logit) { return std::isnan(logit); }, -INF);  // sorting needs an order
        for (int row = 0; row < rows; row++) {
            const float* logits = &all_logits[int64_t(row) * router->width()];
            std::iota(order.begin(), order.end(), 0);
            std::partial_sort(order.begin(), order.begin() + top_k, order.end(), [&](int a, int b) {
                return logits[a] > logits[b] || (logits[a] == logits[b] && a < b);
            });
            auto odds = [&](int rank) { return std::exp(logits[order[rank]] - logits[order[0]]); };
            float total = 0;
            for (int rank = 0; rank < (renormalize ? top_k : routed); rank++) total += odds(rank);
            for (int rank = 0; rank < top_k; rank++) routes[order[rank]].push_back({row, odds(rank) / total});
            for (size_t shared = routed; shared < routes.size(); shared++)
                routes[shared].push_back({row, 1 / (1 + std::exp(-logits[routed]))});
        }
        return routes;
    }
};

}  // namespace ISA
