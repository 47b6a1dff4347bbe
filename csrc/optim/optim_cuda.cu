#include "core/cuda_tile.cuh"
// The tile comes first, and the entry points last.
#include "optim/kernels.h"

#include "core/cuda_kernel.cuh"

SCRIMP_CUDA_KERNEL(PrepareStep);
SCRIMP_CUDA_KERNEL(Step);
SCRIMP_CUDA_KERNEL(OwnerStep);
SCRIMP_CUDA_KERNEL(ConvertState);
SCRIMP_CUDA_KERNEL(SumSquares);
SCRIMP_CUDA_KERNEL(MeanSquares);
