// Which builds of the kernels this CPU can run. Compiled for the oldest one.
#include <nanobind/nanobind.h>

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

NB_MODULE(_features, m) {
    nanobind::list usable;  // best first
#if defined(__x86_64__)
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                  __builtin_cpu_supports("avx512vl");
    if (avx512 && __builtin_cpu_supports("avx512vnni")) usable.append("avx512_vnni");
#ifdef KNOWS_AVX_VNNI
    if (avx2 && __builtin_cpu_supports("avxvnni")) usable.append("avx_vnni");
#endif
    if (avx512) usable.append("avx512");
    if (avx2) usable.append("avx2");
#elif defined(__aarch64__) && defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) usable.append("neon");
#elif defined(__aarch64__) && defined(__APPLE__)
    usable.append("neon");
#endif
    usable.append("portable");
    m.attr("usable") = usable;
}
