#include "core/cpu_tile.h"
// The tile comes first, and the entry points last.
#include "local/kernels.h"

#include "core/cpu_kernel.h"

SCRIMP_CPU_KERNEL(EncodeDelta);
SCRIMP_CPU_KERNEL(OuterStep);
