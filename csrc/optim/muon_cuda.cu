#include "core/cuda_tile.cuh"
// The tile comes first, and the entry points last.
#include "optim/muon.h"

#include "core/cuda_kernel.cuh"

SCRIMP_CUDA_KERNEL(Momentum);
SCRIMP_CUDA_KERNEL(MatrixNorm);
SCRIMP_CUDA_KERNEL(Normalize);
