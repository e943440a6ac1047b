// Rows of several tables, side by side. See `gather` in interface.py.
#pragma once

#include <stdexcept>
#include <tuple>
#include <vector>

#include "tiles.h"

namespace ISA {

template <class T>
void widen_row(const T* from, float* to, int width) {
    int i = 0;
    for (; i + LANES <= width; i += LANES) store(to + i, widen(from + i));
    if (i == width) return;
    alignas(64) char rest[LANES * sizeof(T)] = {};
    std::memcpy(rest, from + i, (width - i) * sizeof(T));
    store_some(to + i, widen(reinterpret_cast<const T*>(rest)), width - i);
}

// GGUF's Q8_0.
struct ScaledBytes {
    Float16 scale;
    int8_t values[32];
};

inline void widen_row(const ScaledBytes* from, float* to, int width) {
    for (float scale; width > 0; width -= 32, from++) {
        widen_row(&from->scale, &scale, 1);
        for (int8_t value : from->values) *to++ = value * scale;
    }
}

// A table's address, format, height and width, then its rows and their norm. A table of int8 is in Q8_0.
using Pick = std::tuple<uintptr_t, Format, int64_t, int, std::vector<int64_t>, Norm>;

inline void gather(const std::vector<Pick>& picks, const float* scale, float* out, int count, int columns) {
    for (int64_t r = 0; r < count; r++) {
        float *start = out + r * columns, *to = start;
        for (auto& [table, format, height, width, rows, norm] : picks) {
            int64_t row = rows.at(r);
            if (row < 0 || row >= height) throw std::out_of_range("the table has no such row");
            auto read = [&, table = table, width = width]<class T>(T*) {
                widen_row(reinterpret_cast<const T*>(table) + row * width, to, width);
            };
            if (format == Format::int8) widen_row(reinterpret_cast<const ScaledBytes*>(table) + row * width / 32, to, width);
            else with_type(format, read);
            if (norm.weight) norm.apply(to, to, width);
            to += width;
        }
        for (int c = 0; scale && c < columns; c++) start[c] *= scale[c];
    }
}

}  // namespace ISA
