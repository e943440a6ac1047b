// Vectors. The kernels are compiled once for each instruction set, and this is the only file that tells them apart.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#endif

#define INLINE [[gnu::always_inline]] inline
#define UNROLL _Pragma("GCC unroll 32")

namespace ISA {

// A register tile is TILE_VECTORS wide, and as many rows tall as the registers allow.
#if defined(__AVX512F__)
constexpr int LANES = 16, TILE_VECTORS = 2, FLOAT_ROWS = 12, BYTE_ROWS = 12;
#elif defined(__AVX2__)
constexpr int LANES = 8, TILE_VECTORS = 2, FLOAT_ROWS = 6, BYTE_ROWS = 6;
#elif defined(__aarch64__)
constexpr int LANES = 4, TILE_VECTORS = 4, FLOAT_ROWS = 6, BYTE_ROWS = 6;
#else
constexpr int LANES = 4, TILE_VECTORS = 2, FLOAT_ROWS = 4, BYTE_ROWS = 4;
#endif

constexpr float INF = std::numeric_limits<float>::infinity();

template <class T, int N>
struct VectorOf {
    typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, int N = LANES>
using Vector = typename VectorOf<T, N>::type;
using Floats = Vector<float>;
using Ints = Vector<int32_t>;
using Bytes = Vector<uint8_t, 4 * LANES>;

template <class V = Floats>
INLINE V load(const void* from) {
    V v;
    std::memcpy(&v, from, sizeof v);
    return v;
}

template <class V>
INLINE void store(void* to, V v) {
    std::memcpy(to, &v, sizeof v);
}

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Ints splat(int32_t x) { return x - Ints{}; }
INLINE Ints splat_word(const void* from) {
#if defined(__AVX2__)  // as floats, which on AMD leaves the arithmetic ports alone
    Ints v;
    asm("vbroadcastss %1, %0" : "=v"(v) : "m"(*static_cast<const int32_t*>(from)));
    return v;
#else
    return splat(load<int32_t>(from));
#endif
}
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats abs(Floats a) { return Floats(Ints(a) & 0x7fffffff); }
constexpr int64_t ceil_div(int64_t n, int64_t unit) { return (n + unit - 1) / unit; }
constexpr int64_t round_up(int64_t n, int64_t unit) { return ceil_div(n, unit) * unit; }

// Contraction is off in the build, so a product is fused exactly where this is called, in every tile shape alike.
INLINE Floats fma(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(__ARM_FEATURE_DOTPROD)
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
}

// Lane i takes lane i ^ Distance.
template <int Distance, class V>
INLINE V swap_lanes(V v) {
    return [&]<int... I>(std::integer_sequence<int, I...>) {
        return V{v[I ^ Distance]...};
    }(std::make_integer_sequence<int, LANES>{});
}

template <int Distance = LANES / 2, class V, class Join>
INLINE auto reduce(V v, Join join) {
    if constexpr (Distance == 0) return v[0];
    else return reduce<Distance / 2>(join(v, swap_lanes<Distance>(v)), join);
}

template <class V>
INLINE auto sum_lanes(V v) {
    return reduce(v, [](V a, V b) { return a + b; });
}

INLINE float max_lanes(Floats v) {
    return reduce(v, [](Floats a, Floats b) { return max(a, b); });
}

// Adding this leaves a float's nearest integer in its low bits.
constexpr float ROUNDER = 0x1.8p23f;
INLINE Ints nearest(Floats x) { return Ints(x + ROUNDER) - std::bit_cast<int32_t>(ROUNDER); }

// 2^x for x <= 0, to float precision. It is exactly 0 below 2^-100, so no slow denormal follows from it.
INLINE Floats exp2(Floats x) {
    Floats shifted = x + ROUNDER, part = x - (shifted - ROUNDER), y = splat(1.535336188e-4f);
    for (float c : {1.339887440e-3f, 9.618437357e-3f, 5.550332471e-2f, 2.402264791e-1f, 6.931472028e-1f, 1.0f})
        y = fma(y, part, splat(c));
    return x < -100.0f ? Floats{} : Floats(Ints(y) + (Ints(shifted) << 23));
}

// 2^(x + Shift) for x <= 0, to 4 parts in a million. It too is exactly 0 below x = -100.
template <int Shift>
INLINE Floats rough_exp2(Floats x) {
    constexpr float UP = 1 << Shift;
    Floats shifted = x + ROUNDER, part = x - (shifted - ROUNDER), y = splat(9.570102e-3f * UP);
    for (float c : {5.591786e-2f, 2.402474e-1f, 6.931218e-1f, 9.999993e-1f}) y = fma(y, part, splat(c * UP));
    return x < -100.0f ? Floats{} : Floats(Ints(y) + (Ints(shifted) << 23));
}
constexpr float LOG2_E = 1.4426950408889634f;

// Weight bytes are stored as w + 128. `dot` adds four products of a weight and a signed activation to each lane.
// Where it multiplies the stored bytes as they are, DOT_BIAS says how much of the activations' sum to take off.
#if defined(__AVX512VNNI__)
constexpr int DOT_BIAS = 128;
INLINE Ints dot(Ints sum, Bytes w, Ints x) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));  // the intrinsic makes GCC copy every accumulator
    return sum;
}
#elif defined(__AVXVNNI__)
constexpr int DOT_BIAS = 128;
INLINE Ints dot(Ints sum, Bytes w, Ints x) {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(w), "x"(x));
    return sum;
}
#elif defined(__AVX2__)
#define SHORT_SUMS
constexpr int DOT_BIAS = 128;
INLINE Ints dot(Ints sum, Bytes w, Ints x) {
    Ints pairs;
    asm("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+v"(sum), "=&v"(pairs) : "v"(w), "v"(x));
    return sum;
}
#elif defined(__ARM_FEATURE_DOTPROD)
constexpr int DOT_BIAS = 0;
INLINE Ints dot(Ints sum, Bytes w, Ints x) { return vdotq_s32(sum, int8x16_t(w ^ 128), int8x16_t(x)); }
#else
constexpr int DOT_BIAS = 0;
INLINE Ints dot(Ints sum, Bytes w, Ints x) {
    using Shorts = Vector<int16_t, 2 * LANES>;
    Shorts a = Shorts(w ^ 128), b = Shorts(x);
    Ints pairs = Ints((a << 8 >> 8) * (b << 8 >> 8) + (a >> 8) * (b >> 8));
    return sum + (pairs << 16 >> 16) + (pairs >> 16);
}
#endif

// x86 without VNNI has no such instruction, and widening every product to 32 bits would more than halve its speed.
// There a lane is two 16-bit sums, of inputs 0 and 1 of each four and of inputs 2 and 3. They may wrap on the way, and
// `widen_sums` joins them after a run of inputs. `short_step` in rows.h makes sure that they end within range.
#ifdef SHORT_SUMS
constexpr bool SHORT = true;
INLINE Ints widen_sums(Ints sums) {
    static constexpr Vector<int16_t, 2 * LANES> ONES = Vector<int16_t, 2 * LANES>{} + 1;
    asm("vpmaddwd %1, %0, %0" : "+v"(sums) : "m"(ONES));
    return sums;
}
#else
constexpr bool SHORT = false;
INLINE Ints widen_sums(Ints sums) { return sums; }
#endif

#if defined(__AVX2__)
constexpr bool HAS_SHORT_PRODUCTS = true;
#else
constexpr bool HAS_SHORT_PRODUCTS = false;
#endif

// Adds two products of 16-bit integers to each lane.
INLINE Ints dot_shorts(Ints sum, Ints w, Ints x) {
#if defined(__AVX512VNNI__)
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
#elif defined(__AVXVNNI__)
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(w), "x"(x));
#elif defined(__AVX2__)
    Ints pairs;
    asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(pairs) : "v"(w), "v"(x));
#else
    sum += (w << 16 >> 16) * (x << 16 >> 16) + (w >> 16) * (x >> 16);
#endif
    return sum;
}

// Each byte of `index`, which is below 16, picks from `table`.
INLINE Bytes look_up(const uint8_t (&table)[16], Bytes index) {
#if defined(__AVX512F__)
    return Bytes(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), __m512i(index)));
#elif defined(__AVX2__)
    return Bytes(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), __m256i(index)));
#elif defined(__ARM_FEATURE_DOTPROD)
    return vqtbl1q_u8(vld1q_u8(table), index);
#else
    for (int i = 0; i < 4 * LANES; i++) index[i] = table[index[i]];
    return index;
#endif
}

// Stored number types. `widen` reads LANES of them, and the constructor rounds to the nearest.
struct BFloat16 {
    uint16_t bits;
    BFloat16() = default;
    BFloat16(float x) {
        uint32_t wide = std::bit_cast<uint32_t>(x);
        bits = (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
    }
};

struct Float16 {
    uint16_t bits;
    Float16() = default;
    Float16(float x) {  // saturates, where IEEE would give infinity
        uint32_t wide = std::bit_cast<uint32_t>(std::min(std::fabs(x), 65504.0f) * 0x1p-112f);
        bits = (wide + 0xfff + (wide >> 13 & 1)) >> 13 | std::signbit(x) << 15;
    }
};

INLINE Ints widen_shorts(const void* from) {
#if defined(__AVX512F__)
    return Ints(_mm512_cvtepu16_epi32(load<__m256i>(from)));
#elif defined(__AVX2__)
    return Ints(_mm256_cvtepu16_epi32(load<__m128i>(from)));
#else
    return __builtin_convertvector(load<Vector<uint16_t>>(from), Ints);
#endif
}

INLINE Floats widen(const float* from) { return load(from); }
INLINE Floats widen(const BFloat16* from) { return Floats(widen_shorts(from) << 16); }

INLINE Floats widen(const Float16* from) {
#if defined(__AVX512F__)
    return _mm512_cvtph_ps(load<__m256i>(from));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(load<__m128i>(from));
#else
    Ints bits = widen_shorts(from);
    return Floats(Ints(Floats((bits & 0x7fff) << 13) * 0x1p112f) | (bits >> 15 << 31));
#endif
}

INLINE Floats widen(const int8_t* from) {
#if defined(__AVX512F__)
    return to_floats(Ints(_mm512_cvtepi8_epi32(load<__m128i>(from))));
#elif defined(__AVX2__)
    return to_floats(Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from)))));
#else
    return __builtin_convertvector(load<Vector<int8_t>>(from), Floats);
#endif
}

// Each becomes a lane for `dot_shorts`.
struct BytePair {
    int8_t values[2];
};

INLINE Ints widen(const BytePair* from) {
#if defined(__AVX512F__)
    return Ints(_mm512_cvtepi8_epi16(load<__m256i>(from)));
#elif defined(__AVX2__)
    return Ints(_mm256_cvtepi8_epi16(load<__m128i>(from)));
#else
    return Ints(__builtin_convertvector(load<Vector<int8_t, 2 * LANES>>(from), Vector<int16_t, 2 * LANES>));
#endif
}

// The low byte of each lane.
INLINE void store_bytes(void* to, Ints v) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    __m256i low = _mm256_shuffle_epi8(__m256i(v), _mm256_set1_epi32(0x0c080400));
    store(to, Vector<int32_t, 2>{Ints(low)[0], Ints(low)[4]});
#else
    store(to, __builtin_convertvector(v, Vector<int8_t>));
#endif
}

// The lanes of both, which must fit 16 bits.
INLINE void store_shorts(void* to, Ints first, Ints second) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    store(to, _mm256_permute4x64_epi64(_mm256_packs_epi32(__m256i(first), __m256i(second)), 0xd8));
#else
    store(to, __builtin_convertvector(first, Vector<int16_t>));
    store(static_cast<int16_t*>(to) + LANES, __builtin_convertvector(second, Vector<int16_t>));
#endif
}

// Adds LANES 32-bit integers to as many of 64 bits.
INLINE void add_to_longs(int64_t* to, const void* from) {
    constexpr int HALF = LANES / 2;
    using Longs = Vector<int64_t, HALF>;
    UNROLL for (int i = 0; i < LANES; i += HALF) {
        auto half = load<Vector<int32_t, HALF>>(static_cast<const int32_t*>(from) + i);
#if defined(__AVX512F__)
        Longs wide = Longs(_mm512_cvtepi32_epi64(__m256i(half)));
#elif defined(__AVX2__)
        Longs wide = Longs(_mm256_cvtepi32_epi64(__m128i(half)));
#else
        Longs wide = __builtin_convertvector(half, Longs);
#endif
        store(to + i, load<Longs>(to + i) + wide);
    }
}

// LANES of them, each below 2^51. Adding the bits of 1.5 * 2^52 makes one a double, with no instruction for that.
INLINE Floats longs_to_floats(const int64_t* from) {
    constexpr int HALF = LANES / 2;
    Vector<float, HALF> halves[2];
    UNROLL for (int i = 0; i < 2; i++) {
        auto shifted = load<Vector<int64_t, HALF>>(from + i * HALF) + std::bit_cast<int64_t>(0x1.8p52);
        halves[i] = __builtin_convertvector(Vector<double, HALF>(shifted) - 0x1.8p52, Vector<float, HALF>);
    }
    return load(halves);
}

// LANES floats, or the `left` that remain, followed by `filler`.
INLINE Floats load_some(const float* from, int64_t left, float filler = 0) {
    if (left >= LANES) return load(from);
    Floats v = splat(filler);
    for (int i = 0; i < left; i++) v[i] = from[i];
    return v;
}

INLINE void store_some(float* to, Floats v, int64_t left) {
    if (left >= LANES) return store(to, v);
    for (int i = 0; i < left; i++) to[i] = v[i];
}

enum class Format { float32, bfloat16, float16, int8, int4, int16, mxfp4, int5, int6 };

// Calls use(T*) with the type in which a format stores one number.
template <class Use>
auto with_type(Format format, Use use) {
    switch (format) {
        case Format::float32: return use(static_cast<float*>(nullptr));
        case Format::bfloat16: return use(static_cast<BFloat16*>(nullptr));
        case Format::float16: return use(static_cast<Float16*>(nullptr));
        default: return use(static_cast<int8_t*>(nullptr));
    }
}

}  // namespace ISA
