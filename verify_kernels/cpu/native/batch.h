// The rows of one pass. See batch.py.
#pragma once

#include <tuple>
#include <vector>

#include "cache.h"

namespace ISA {

struct Batch {
    // Pages, trunks, branches, the state's slot, and whether the rows see those after them.
    using Rows = std::tuple<std::vector<int64_t>, std::vector<int64_t>, std::vector<uint64_t>, int64_t, bool>;

    std::vector<int64_t> trunks, positions, slots, row_starts{0};
    std::vector<uint64_t> branches;
    std::vector<std::vector<int64_t>> pages;  // of each sequence
    std::vector<int64_t> state_slots;

    explicit Batch(std::vector<Rows> sequences) {
        for (auto& [own_pages, own_trunks, own_branches, state_slot, bidirectional] : sequences) {
            for (size_t i = 0; i < own_trunks.size(); i++) {
                trunks.push_back(own_trunks[i]), branches.push_back(own_branches.at(i));
                int key = key_end(trunks.size() - 1) - 1;
                positions.push_back(trunks.back() + std::popcount(branches.back()) - 1);
                slots.push_back(own_pages.at(key / PAGE_TOKENS) * PAGE_TOKENS + key % PAGE_TOKENS);
                if (bidirectional) trunks.back() = own_trunks.back();
            }
            row_starts.push_back(trunks.size()), pages.push_back(std::move(own_pages)), state_slots.push_back(state_slot);
        }
    }

    int rows() const { return trunks.size(); }
    int key_end(int row) const { return trunks[row] + std::bit_width(branches[row]); }
};

}  // namespace ISA
