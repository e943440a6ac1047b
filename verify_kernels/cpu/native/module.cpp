// The Python binding of one instruction set's kernels. Tensors arrive as addresses, which backend.py has checked.
#include <nanobind/nanobind.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "sampling.h"
#include "stack.h"

namespace nb = nanobind;

// nanobind tells types apart by name, so each instruction set's have a namespace of their own.
namespace ISA {

using Address = uintptr_t;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

float* floats(Address at) { return reinterpret_cast<float*>(at); }

template <class T>
void widen_row(const T* from, float* to, int width) {
    int i = 0;
    for (; i + LANES <= width; i += LANES) store(to + i, widen(from + i));
    if (i == width) return;
    alignas(64) char rest[LANES * sizeof(T)] = {};
    std::memcpy(rest, from + i, (width - i) * sizeof(T));
    store_some(to + i, widen(reinterpret_cast<const T*>(rest)), width - i);
}

// A table's address, format, height and width, then its rows and their norm. See `gather` in interface.py.
using Pick = std::tuple<Address, Format, int64_t, int, std::vector<int64_t>, Norm>;

void gather(const std::vector<Pick>& picks, Address scale, Address out, int count, int columns) {
    for (int64_t r = 0; r < count; r++) {
        float *start = floats(out) + r * columns, *to = start;
        for (auto& [table, format, height, width, rows, norm] : picks) {
            int64_t row = rows.at(r);
            if (row < 0 || row >= height) throw std::out_of_range("the table has no such row");
            auto read = [&, table = table, width = width]<class T>(T*) {
                widen_row(reinterpret_cast<const T*>(table) + row * width, to, width);
            };
            with_type(format, read);
            if (norm.weight) norm.apply(to, to, width);
            to += width;
        }
        for (int c = 0; scale && c < columns; c++) start[c] *= floats(scale)[c];
    }
}

auto rank(Address logits, int rows, int size, int count) {
    std::vector<std::vector<int>> tokens(rows);
    std::vector<std::vector<float>> values(rows);
    std::vector<double> log_totals(rows);
    in_parallel(rows, [&](int r) {
        Logits row{floats(logits) + int64_t(r) * size, size};
        float top = row.top();
        log_totals[r] = top + std::log(row.mass(top, 1, -INF));
        for (int token : tokens[r] = row.best(count)) values[r].push_back(row.values[token]);
    });
    return std::tuple(tokens, values, log_totals);
}

// Only reads memory, in the quickest way that we know, to measure the bandwidth.
void read_memory(Address memory, int64_t bytes) {
    constexpr int TASK_BYTES = 1 << 16, AHEAD_BYTES = 1024;
    int64_t gap = bytes / STREAMS / 64 * 64;
    in_parallel(ceil_div(gap, TASK_BYTES), [&](int64_t task) {
        const char* start = reinterpret_cast<const char*>(memory) + task * TASK_BYTES;
        Prefetch ahead(start + AHEAD_BYTES, gap, 2 * gap, 64, 1);
        for (int64_t at = 0; at < std::min<int64_t>(TASK_BYTES, gap - task * TASK_BYTES); at += 64, ahead.next())
            UNROLL for (int s = 0; s < STREAMS; s++) static_cast<const volatile char*>(start)[s * gap + at];
    });
}

}  // namespace ISA

using namespace ISA;

#define MODULE(name, m) NB_MODULE(name, m)

MODULE(ISA, m) {
    m.attr("MAX_HEAD_DIM") = MAX_HEAD_DIM;
    m.def("set_threads", [](int count) { Team::get().resize(count); });

    nb::enum_<Format>(m, "Format")
        .value("float32", Format::float32)
        .value("bfloat16", Format::bfloat16)
        .value("float16", Format::float16)
        .value("int8", Format::int8)
        .value("int4", Format::int4);

    nb::class_<Norm>(m, "Norm")
        .def("__init__", [](Norm* self, Address weight, float eps) { *self = {floats(weight), eps}; })
        .def("apply", [](const Norm& self, Address x, int64_t rows, int width, Address out) {
            for (int64_t row = 0; row < rows; row++) self.apply(floats(x) + row * width, floats(out) + row * width, width);
        });

    nb::class_<Linear>(m, "Linear")
        .def(nb::init<Format, int, int, bool, Norm>())
        .def("bytes", &Linear::bytes)
        .def("use_memory", [](Linear& self, Address memory) { self.memory = reinterpret_cast<void*>(memory); })
        .def("set_rows", [](Linear& self, const std::vector<int64_t>& rows, Address weights, Address bias) {
            self.set_rows(rows.data(), rows.size(), floats(weights), floats(bias));
        }, WithoutGil())
        .def("run", [](const Linear& self, Address x, int rows, Address out, bool add) {
            self.run(floats(x), rows, floats(out), add);
        }, WithoutGil());

    nb::class_<Cache>(m, "Cache")
        .def("__init__", [](Cache* self, Format format, Address memory, int layers, int pages, int kv_heads, int dim) {
            *self = {format, reinterpret_cast<char*>(memory), layers, pages, kv_heads, dim};
        })
        .def("page_bytes", &Cache::page_bytes)
        .def("move", &Cache::move, WithoutGil());

    nb::class_<Batch>(m, "Batch").def(nb::init<std::vector<Batch::Rows>>());

    nb::class_<Attention>(m, "Attention")
        .def("__init__", [](Attention* self, Cache cache, int layer, int heads, Address rope, int window, int first_key,
                            Norm q_norm, Norm k_norm) {
            *self = {cache, layer, heads, floats(rope), window, first_key, q_norm, k_norm};
        })
        .def("run", [](const Attention& self, Address x, const Batch& batch, Address out) {
            self.run(floats(x), batch, floats(out));
        }, WithoutGil());

    nb::class_<Block>(m, "Block").def(nb::init<const Linear&, const Attention&, const Linear&, const Linear&, const Linear&>());

    nb::class_<Stack>(m, "Stack")
        .def(nb::init<std::vector<Block>>())
        .def("run", [](const Stack& self, Address x, Address residual, const Batch& batch, const Stack::Taps& taps) {
            self.run(floats(x), floats(residual), batch, taps);
        }, WithoutGil());

    m.def("gather", &gather);
    m.def("read_memory", &read_memory, WithoutGil());
    m.def("rank", &rank, WithoutGil());
    m.def("draw", [](Address logits, int size, double temperature, int64_t top_k, double top_p, double min_p,
                     uint64_t seed, uint64_t position) {
        return draw({floats(logits), size}, temperature, top_k, top_p, min_p, {seed, position});
    }, WithoutGil());
}
