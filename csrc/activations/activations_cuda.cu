#include "core/cuda_tile.cuh"
// The tile comes first, and the entry points last.
#include "activations/indices.h"
#include "activations/masks.h"
#include "activations/quantize.h"

#include "core/cuda_kernel.cuh"

SCRIMP_CUDA_KERNEL(PackMask);
SCRIMP_CUDA_KERNEL(UnpackMask);
SCRIMP_CUDA_KERNEL(Relu);
SCRIMP_CUDA_KERNEL(ApplyMask);
SCRIMP_CUDA_KERNEL(ChooseWidths);
SCRIMP_CUDA_KERNEL(Quantize);
SCRIMP_CUDA_KERNEL(Dequantize);
SCRIMP_CUDA_KERNEL(PackIndices);
SCRIMP_CUDA_KERNEL(UnpackIndices);
