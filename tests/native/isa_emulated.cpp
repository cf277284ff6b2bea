// The AVX-512 BF16 kernels with their one special instruction spelled out, so that any CPU can run them.
#include "kernels.h"

#define LANES 16
#define DOT_BF16_PAIRS(sum, a, b)                                               \
  ((sum) + (Floats)((Words)(a) & 0xffff0000) * (Floats)((Words)(b) & 0xffff0000) + \
   (Floats)((Words)(a) << 16) * (Floats)((Words)(b) << 16))
#define KERNEL_TABLE kPortable
#include "table.h"

const outrider::Kernels outrider::kAvx2 = {}, outrider::kAvx512 = {}, outrider::kAvx512Bf16 = {};
