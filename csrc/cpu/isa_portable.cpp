// 128-bit vectors with no intrinsics: any CPU.
#include "kernels.h"

#define LANES 4
#define KERNEL_TABLE kPortable
#include "table.h"
