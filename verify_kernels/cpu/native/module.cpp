// The Python binding of one instruction set's kernels. Tensors arrive as addresses, which backend.py has checked.
#include <nanobind/nanobind.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "bandwidth.h"
#include "gather.h"
#include "sampling.h"
#include "stack.h"

namespace nb = nanobind;

// nanobind tells types apart by name, so each instruction set's have a namespace of their own.
namespace ISA {

using Address = uintptr_t;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

float* floats(Address at) { return reinterpret_cast<float*>(at); }
const int64_t* longs(Address at) { return reinterpret_cast<const int64_t*>(at); }

nb::object view_of(std::vector<float>& values) {
    return nb::steal(PyMemoryView_FromMemory(reinterpret_cast<char*>(values.data()), values.size() * sizeof(float), PyBUF_WRITE));
}

template <class Op>
auto row_op(nb::module_& m, const char* name) {
    return nb::class_<Op>(m, name).def("run", [](const Op& self, Address x, int rows, Address out, bool add, Address lora_ids) {
        self.run(floats(x), rows, floats(out), add, longs(lora_ids));
    }, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg("lora_ids") = 0, WithoutGil());
}

auto rank(Address logits, int rows, int size, int count, bool totals) {
    std::vector<std::vector<int>> tokens(rows);
    std::vector<std::vector<float>> values(rows);
    std::vector<double> log_totals(rows);
    in_parallel(rows, [&](int r) {
        Logits row{floats(logits) + int64_t(r) * size, size};
        if (totals) {
            float top = row.top();
            log_totals[r] = top + std::log(row.mass(top, 1, -INF));
        }
        for (int token : tokens[r] = row.best(count)) values[r].push_back(row.values[token]);
    });
    return std::tuple(tokens, values, log_totals);
}

}  // namespace ISA

using namespace ISA;

#define MODULE(name, m) NB_MODULE(name, m)

MODULE(ISA, m) {
    m.attr("MAX_HEAD_DIM") = MAX_HEAD_DIM;
    m.attr("HAS_SHORT_PRODUCTS") = HAS_SHORT_PRODUCTS;
    m.def("set_threads", [](int count) { Team::get().resize(count); });

    nb::enum_<Format>(m, "Format")
        .value("float32", Format::float32)
        .value("bfloat16", Format::bfloat16)
        .value("float16", Format::float16)
        .value("int8", Format::int8)
        .value("int6", Format::int6)
        .value("int5", Format::int5)
        .value("int4", Format::int4)
        .value("int16", Format::int16)
        .value("mxfp4", Format::mxfp4);

    nb::class_<Norm>(m, "Norm")
        .def("__init__", [](Norm* self, Address weight, float eps) { *self = {floats(weight), eps}; });

    nb::class_<Activation>(m, "Activation").def(nb::init<float, float, float, float>());

    row_op<NormOp>(m, "NormOp").def(nb::init<Norm, int>());

    row_op<Experts>(m, "Experts")
        .def(nb::init<const Linear*, std::vector<const Linear*>, std::vector<const Linear*>, int, int, bool>());

    row_op<Linear>(m, "Linear")
        .def(nb::init<Format, int, int, bool, Norm, Activation>())
        .def("bytes", &Linear::bytes)
        .def("scales", [](Linear& self) { return view_of(self.scales); })
        .def("biases", [](Linear& self) { return view_of(self.biases); })
        .def("use_memory", [](Linear& self, Address memory) { self.memory = reinterpret_cast<void*>(memory); })
        .def("set_lora", [](Linear& self, size_t id, Format format, int rank, int inputs, int window, Address a, Address b,
                            Address windows) {
            self.loras.resize(std::max(self.loras.size(), id + 1));
            self.loras[id] = {format, rank, inputs, window, reinterpret_cast<const char*>(a), reinterpret_cast<const char*>(b),
                              reinterpret_cast<const Lora::Window*>(windows)};
        })
        .def("set_rows", [](Linear& self, const std::vector<int64_t>& rows, Format source, Address weights, Address bias) {
            self.set_rows(rows.data(), rows.size(), source, floats(weights), floats(bias));
        }, WithoutGil());

    nb::class_<Cache>(m, "Cache")
        .def("__init__", [](Cache* self, Format format, Address memory, int layers, int pages, int kv_heads, int dim) {
            *self = {format, reinterpret_cast<char*>(memory), layers, pages, kv_heads, dim};
        })
        .def("page_bytes", &Cache::page_bytes)
        .def("move", &Cache::move, WithoutGil());

    nb::class_<Batch>(m, "Batch").def(nb::init<std::vector<Batch::Rows>>());

    nb::class_<Attention>(m, "Attention")
        .def("__init__", [](Attention* self, Cache cache, int layer, int heads, Address rope, int window, int late_window,
                            int first_key, Norm q_norm, Norm k_norm, Norm v_norm, Address sinks, Address query_scales,
                            bool output_gate, bool shares_kv) {
            *self = {cache, layer, heads, floats(rope), window, late_window, first_key, q_norm, k_norm, v_norm,
                     floats(sinks), floats(query_scales), output_gate, shares_kv};
        })
        .def("run", [](const Attention& self, Address x, const Batch& batch, Address out) {
            self.run(floats(x), batch, floats(out));
        }, WithoutGil());

    nb::class_<GatedDelta>(m, "GatedDelta")
        .def("__init__", [](GatedDelta* self, int key_heads, int heads, int key_dim, int value_dim, int conv_width, Address conv,
                            Address decay_rates, Address dt_bias, Norm norm, Address states, Address drafted, int drafted_rows) {
            *self = {key_heads, heads, key_dim, value_dim, conv_width, floats(conv), floats(decay_rates), floats(dt_bias),
                     norm, floats(states), floats(drafted), drafted_rows};
        })
        .def("run", [](const GatedDelta& self, Address x, const Batch& batch, Address out) {
            self.run(floats(x), batch, floats(out));
        }, WithoutGil())
        .def("commit", &GatedDelta::commit, WithoutGil());

    nb::class_<Stack>(m, "Stack")
        .def(nb::init<std::vector<std::vector<Stack::Chain>>>())
        .def("run", [](const Stack& self, Address x, Address residual, const Batch& batch, const Stack::AuxStates& aux,
                       Address lora_ids) {
            self.run(floats(x), floats(residual), batch, aux, longs(lora_ids));
        }, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg("lora_ids") = 0, WithoutGil());

    m.def("gather", [](const std::vector<Pick>& picks, Address scale, Address out, int count, int columns) {
        gather(picks, floats(scale), floats(out), count, columns);
    });
    m.def("read_memory", [](Address memory, int64_t bytes) {
        read_memory(reinterpret_cast<const char*>(memory), bytes);
    }, WithoutGil());
    m.def("rank", &rank, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg("totals") = true, WithoutGil());
    m.def("draw", [](Address logits, int size, double temperature, int64_t top_k, double top_p, double min_p,
                     uint64_t seed, uint64_t position) {
        return draw({floats(logits), size}, temperature, top_k, top_p, min_p, {seed, position});
    }, WithoutGil());
}
