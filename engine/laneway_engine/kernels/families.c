/* The library holds several kernel families, and offers those that this CPU can run. */
#include <string.h>

#include "kernels.h"

#ifdef __aarch64__
#include <sys/auxv.h>
#elif defined __x86_64__
#include <cpuid.h>

static bool has_avx2(void) {
    unsigned a, b, c, d;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &a, &b, &c, &d) && c & bit_F16C;
}

static bool has_avx512(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}
#endif

extern const family family_avx512, family_avx512bw, family_avxvnni, family_avx2, family_i8mm,
    family_neon, family_portable;

/* Returns the kernel family of this name, or NULL if there is none or this CPU cannot run it. */
EXPORT const family *lw_family(const char *name) {
#ifdef __aarch64__
#if defined HAS_i8mm && defined HWCAP2_I8MM
    if (!strcmp(name, "i8mm") && getauxval(AT_HWCAP) & HWCAP_ASIMDDP &&
        getauxval(AT_HWCAP2) & HWCAP2_I8MM)
        return &family_i8mm;
#endif
    if (!strcmp(name, "neon") && getauxval(AT_HWCAP) & HWCAP_ASIMDDP)
        return &family_neon;
#elif defined __x86_64__
    if (!strcmp(name, "avx512") && has_avx512() && __builtin_cpu_supports("avx512vnni"))
        return &family_avx512;
    if (!strcmp(name, "avx512bw") && has_avx512())
        return &family_avx512bw;
#ifdef HAS_avxvnni
    unsigned a, b, c, d;
    if (!strcmp(name, "avxvnni") && has_avx2() && __get_cpuid_count(7, 1, &a, &b, &c, &d) &&
        a & bit_AVXVNNI)
        return &family_avxvnni;
#endif
    if (!strcmp(name, "avx2") && has_avx2())
        return &family_avx2;
#endif
    return strcmp(name, "portable") ? NULL : &family_portable;
}
