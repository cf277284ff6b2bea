#include "kernels.h"

#ifdef __x86_64__
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,fma,avx512vnni")
#define LANES 16
#define INTRINSIC(name) _mm512_##name
#define DOT_BYTES(sum, a, b) asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#define KERNEL_TABLE kAvx512Vnni
#include "table.h"
#endif
