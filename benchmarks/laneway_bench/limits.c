/* These two loops do nothing but reach the machine's limits. Each call uses one thread. */
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
#define FOUR_TIMES(f) f(0) f(1) f(2) f(3)
#define TWELVE_TIMES(f) FOUR_TIMES(f) f(4) f(5) f(6) f(7) f(8) f(9) f(10) f(11)

/* Read a word of every cache line, in four streams, to keep more misses in flight than one can. */
EXPORT uint64_t lw_read(const uint64_t *words, size_t count) {
    const size_t quarter = count / 4;
    uint64_t sum = 0;
    for (size_t i = 0; i < quarter; i += 8)
        for (int stream = 0; stream < 4; stream++) {
            __builtin_prefetch(words + stream * quarter + i + 128);
            sum += words[stream * quarter + i];
        }
    return sum;
}

/* Repeat the CPU's widest 8-bit multiply, and return the number of products, or 0 without AVX2. */
EXPORT double lw_multiply(long turns) {
#ifdef __x86_64__
#define VNNI(n) "vpdpbusd %%zmm14, %%zmm15, %%zmm" #n "\n"
#define AVX512(n) "vpmaddubsw %%zmm14, %%zmm15, %%zmm" #n "\n"
#define AVX2(n) "vpmaddubsw %%ymm14, %%ymm15, %%ymm" #n "\n"
#define REGISTER(n) "xmm" #n,
    const int vnni = __builtin_cpu_supports("avx512vnni"),
              wide = __builtin_cpu_supports("avx512bw");
    if (!__builtin_cpu_supports("avx2"))
        return 0;
    for (long i = 0; i < turns; i++)
        if (vnni)
            __asm__ volatile(TWELVE_TIMES(VNNI)::: TWELVE_TIMES(REGISTER) "cc");
        else if (wide)
            __asm__ volatile(TWELVE_TIMES(AVX512)::: TWELVE_TIMES(REGISTER) "cc");
        else
            __asm__ volatile(TWELVE_TIMES(AVX2)::: TWELVE_TIMES(REGISTER) "cc");
    __asm__ volatile("vzeroupper");
    return (double)turns * 12 * (wide ? 64 : 32);
#else
    (void)turns;
    return 0;
#endif
}
