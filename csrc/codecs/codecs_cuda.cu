#include "core/cuda_tile.cuh"
// The tile comes first, and the entry points last.
#include "codecs/kernels.h"

#include "core/cuda_kernel.cuh"

SCRIMP_CUDA_KERNEL(Encode);
SCRIMP_CUDA_KERNEL(Decode);
SCRIMP_CUDA_KERNEL(DecodeAdd);
SCRIMP_CUDA_KERNEL(ColumnSquares);
