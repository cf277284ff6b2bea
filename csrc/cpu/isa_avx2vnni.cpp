#include "kernels.h"

#ifdef HAS_AVX2_VNNI
#pragma GCC target("avx2,fma,f16c,avxvnni")
#define LANES 8
#define INTRINSIC(name) _mm256_##name
#define DOT_BYTES(sum, a, b) asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#define KERNEL_TABLE kAvx2Vnni
#include "table.h"
#endif
