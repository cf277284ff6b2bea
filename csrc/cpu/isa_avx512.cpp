#include "kernels.h"

#ifdef __x86_64__
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,fma")
#define LANES 16
#define INTRINSIC(name) _mm512_##name
#define KERNEL_TABLE kAvx512
#include "table.h"
#endif
