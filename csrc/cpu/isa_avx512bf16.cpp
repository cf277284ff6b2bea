#include "kernels.h"

#ifdef __x86_64__
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,fma,avx512bf16")
#define LANES 16
#define INTRINSIC(name) _mm512_##name
#define DOT_BF16_PAIRS(sum, a, b) _mm512_dpbf16_ps(sum, (__m512bh)(a), (__m512bh)(b))
#define KERNEL_TABLE kAvx512Bf16
#include "table.h"
#endif
