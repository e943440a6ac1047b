// The Python binding of one instruction set's kernels. Tensors arrive as addresses, which backend.py has checked.
#include <nanobind/nanobind.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "attention.h"
#include "linear.h"
#include "sampling.h"

namespace nb = nanobind;

// nanobind tells types apart by name, so each instruction set's have a namespace of their own.
namespace ISA {

using Address = uintptr_t;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

float* floats(Address at) { return reinterpret_cast<float*>(at); }
const int64_t* longs(Address at) { return reinterpret_cast<const int64_t*>(at); }

// See Block in interface.py.
struct Block {
    const Linear& qkv;
    const Attention& attention;
    const Linear &out, &gate_up, &down;

    void run(Address x, Address residual, const Batch& batch) const {
        static thread_local Scratch projected_scratch, attended_scratch;
        int64_t rows = batch.rows();
        float* projected = projected_scratch.take<float>(rows * std::max(qkv.width(), gate_up.width()));
        float* attended = attended_scratch.take<float>(rows * attention.heads * attention.cache.head_dim);
        qkv.run(floats(x), rows, projected, false);
        attention.run(projected, batch, attended);
        out.run(attended, rows, floats(residual), true);
        gate_up.run(floats(residual), rows, projected, false);
        down.run(projected, rows, floats(residual), true);
    }
};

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

    nb::class_<Batch>(m, "Batch")
        .def("__init__", [](Batch* self, Address trunks, Address branches, Address positions, Address slots,
                            Address row_starts, Address pages, int sequences, int most_pages) {
            *self = {longs(trunks), longs(branches), longs(positions), longs(slots), longs(row_starts), longs(pages),
                     sequences, most_pages};
        });

    nb::class_<Attention>(m, "Attention")
        .def("__init__", [](Attention* self, Cache cache, int layer, int heads, Address rope, int window, int first_key,
                            Norm q_norm, Norm k_norm) {
            *self = {cache, layer, heads, floats(rope), window, first_key, q_norm, k_norm};
        })
        .def("run", [](const Attention& self, Address x, const Batch& batch, Address out) {
            self.run(floats(x), batch, floats(out));
        }, WithoutGil());

    nb::class_<Block>(m, "Block")
        .def(nb::init<const Linear&, const Attention&, const Linear&, const Linear&, const Linear&>())
        .def("run", &Block::run, WithoutGil());

    m.def("rank", &rank, WithoutGil());
    m.def("draw", [](Address logits, int size, double temperature, int64_t top_k, double top_p, double min_p,
                     uint64_t seed, uint64_t position) {
        return draw({floats(logits), size}, temperature, top_k, top_p, min_p, {seed, position});
    }, WithoutGil());
}
