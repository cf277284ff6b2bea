// Compiles every kernel for one instruction set. The including file defines:
//   LANES           floats in a vector
//   KERNEL_TABLE    the table to fill
//   INTRINSIC       optional: the x86 intrinsic of this width
//   DOT_BF16_PAIRS  optional: sum + the dot product of each lane's two bfloat16 values
//   DOT_BYTES       optional: adds to a sum the dot product of each lane's four unsigned and four signed bytes

namespace outrider {
namespace {

#include "simd.h"
// Each of these builds on simd.h alone.
#include "delta_rule.h"
#include "fused.h"
#include "sample.h"
#include "scale_search.h"
#include "tiles.h"
// The matmuls build on the tiles.
#include "float_matmul.h"
#include "integer_matmul.h"
// These build on the matmuls and the activation.
#include "key_tiles.h"
#include "attention.h"
#include "linear.h"
#include "experts.h"

#define BY_DTYPE(kernel)                                      \
  [](DType dtype, const auto& args) {                         \
    if (dtype == DType::kFloat32) return kernel<float>(args); \
    if (dtype == DType::kBFloat16) return kernel<BF16>(args); \
    return kernel<F16>(args);                                 \
  }

}  // namespace

// The table is constexpr, since an initialiser that ran at load time could use instructions that this CPU lacks.
constexpr Kernels KERNEL_TABLE = {
    BY_DTYPE(linear),    BY_DTYPE(experts),    BY_DTYPE(rms_norm), BY_DTYPE(gated), BY_DTYPE(rope_store),
    BY_DTYPE(attention), BY_DTYPE(delta_rule), BY_DTYPE(quantise), sample,
};

}  // namespace outrider
