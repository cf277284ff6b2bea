#include "kernels.h"

#ifdef __x86_64__
#pragma GCC target("avx2,fma,f16c")
#define LANES 8
#define INTRINSIC(name) _mm256_##name
#define KERNEL_TABLE kAvx2
#include "table.h"
#endif
