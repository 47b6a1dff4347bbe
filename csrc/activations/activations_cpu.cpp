#include "core/cpu_tile.h"
// The tile comes first, and the entry points last.
#include "activations/indices.h"
#include "activations/masks.h"
#include "activations/quantize.h"

#include "core/cpu_kernel.h"

SCRIMP_CPU_KERNEL(PackMask);
SCRIMP_CPU_KERNEL(UnpackMask);
SCRIMP_CPU_KERNEL(Relu);
SCRIMP_CPU_KERNEL(ApplyMask);
SCRIMP_CPU_KERNEL(ChooseWidths);
SCRIMP_CPU_KERNEL(Quantize);
SCRIMP_CPU_KERNEL(Dequantize);
SCRIMP_CPU_KERNEL(PackIndices);
SCRIMP_CPU_KERNEL(UnpackIndices);
