#include "kernels.h"

#ifdef __x86_64__
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,fma,avx512vnni,avx512bf16")
#define LANES 16
#define INTRINSIC(name) _mm512_##name
#define DOT_BF16_PAIRS(sum, a, b) _mm512_dpbf16_ps(sum, (__m512bh)(a), (__m512bh)(b))
#define DOT_BYTES(sum, a, b) asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#define KERNEL_TABLE kAvx512Bf16
#include "table.h"
#endif
