// The kernels without Python, for an emulator. Arguments and arrays come on stdin, and results go to stdout.
#include <cstdio>
#include <string>

#include "attention.h"
#include "linear.h"
#include "sampling.h"

using namespace ISA;

template <class T>
std::vector<T> array() {
    int64_t size = 0;
    if (!std::fread(&size, sizeof size, 1, stdin)) std::abort();
    std::vector<T> values(size);
    if (std::fread(values.data(), sizeof(T), size, stdin) != size_t(size)) std::abort();
    return values;
}

std::vector<float> linear() {
    auto shape = array<int64_t>(), indices = array<int64_t>();  // format, rows, outputs, inputs
    auto weights = array<float>(), gain = array<float>(), x = array<float>();
    Linear layer(Format(shape[0]), shape[2], shape[3], true, {gain.data(), 1e-5});
    std::vector<char> memory(layer.bytes());
    std::vector<float> out(shape[1] * shape[2]);
    layer.memory = memory.data();
    layer.set_rows(indices.data(), indices.size(), Format::float32, weights.data(), nullptr);
    layer.run(x.data(), shape[1], out.data(), false);
    return out;
}

std::vector<float> attention() {
    auto shape = array<int64_t>();  // format, pages, heads, kv_heads, head_dim
    auto rope = array<float>(), qkv = array<float>();
    auto pages = array<int64_t>(), trunks = array<int64_t>();
    Batch batch(std::vector{Batch::Rows{pages, trunks, array<uint64_t>(), 0, false}});
    Cache cache{Format(shape[0]), nullptr, 1, int(shape[1]), int(shape[3]), int(shape[4])};
    std::vector<char> memory(cache.pages * cache.page_bytes(), -1);
    std::vector<float> out(trunks.size() * shape[2] * shape[4]);
    cache.memory = memory.data();
    Attention{cache, 0, int(shape[2]), rope.data(), 1 << 30, 1 << 30, 0, {}, {}}.run(qkv.data(), batch, out.data());
    return out;
}

std::vector<float> draws() {
    auto logits = array<float>();
    std::vector<float> tokens;
    for (int64_t position : array<int64_t>())
        tokens.push_back(draw({logits.data(), int(logits.size())}, 0.8, 500, 0.9, 0, {7, uint64_t(position)}));
    return tokens;
}

int main(int, char** arguments) {
    Team::get().resize(3);
    std::string kernel = arguments[1];
    auto out = kernel == "linear" ? linear() : kernel == "attention" ? attention() : draws();
    std::fwrite(out.data(), sizeof(float), out.size(), stdout);
}
