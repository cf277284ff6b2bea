// Gathers token ranges of scattered blocks into one contiguous buffer, or scatters them back, so that
// the copy engine sees one long run in place of thousands of short ones.
#include "cuda_objects.h"

namespace outrider {
namespace {

constexpr int kThreads = 256;
constexpr int kChunks = 8;  // thread blocks for each range: few, so that the model keeps the SMs

template <class Unit>
__global__ void copy_ranges(const __grid_constant__ Gather gather, char* blocks, char* packed, bool unpack) {
  const Gather::Range range = gather.ranges[blockIdx.y];
  const int64_t bytes = gather.geometry.bytes(range.tokens), stride = gridDim.x * blockDim.x * sizeof(Unit);
  for (int64_t at = (blockIdx.x * blockDim.x + threadIdx.x) * sizeof(Unit); at < bytes; at += stride) {
    Unit* spread = reinterpret_cast<Unit*>(blocks + gather.geometry.offset(range.block, range.first, range.tokens, at));
    Unit* dense = reinterpret_cast<Unit*>(packed + range.packed_at + at);
    *(unpack ? spread : dense) = *(unpack ? dense : spread);
  }
}

}  // namespace

cudaError_t gather_on_gpu(const Gather& gather, char* blocks, char* packed, bool unpack, cudaStream_t stream) {
  const auto kernel = gather.geometry.token_bytes % sizeof(uint4) == 0 ? copy_ranges<uint4> : copy_ranges<uint16_t>;
  kernel<<<dim3(kChunks, gather.count), kThreads, 0, stream>>>(gather, blocks, packed, unpack);
  return cudaGetLastError();
}

}  // namespace outrider
