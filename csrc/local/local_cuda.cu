#include "core/cuda_tile.cuh"
// The tile comes first, and the entry points last.
#include "local/kernels.h"

#include "core/cuda_kernel.cuh"

SCRIMP_CUDA_KERNEL(EncodeDelta);
SCRIMP_CUDA_KERNEL(OuterStep);
