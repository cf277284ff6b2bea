// The AVX-512 BF16 kernels with their two special instructions spelled out, so that any CPU can run them.
#include "kernels.h"

#define LANES 16
#define DOT_BF16_PAIRS(sum, a, b)                                               \
  ((sum) + (Floats)((Words)(a) & 0xffff0000) * (Floats)((Words)(b) & 0xffff0000) + \
   (Floats)((Words)(a) << 16) * (Floats)((Words)(b) << 16))
#define DOT_BYTES(sum, a, b)                  \
  for (int shift = 0; shift < 32; shift += 8) \
  sum += (Ints)((a) >> shift & 0xff) * ((Ints)((b) << (24 - shift)) >> 24)
#define KERNEL_TABLE kPortable
#include "table.h"
