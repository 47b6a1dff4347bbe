#include "core/cpu_tile.h"
// The tile comes first, and the entry points last.
#include "optim/kernels.h"

#include "core/cpu_kernel.h"

SCRIMP_CPU_KERNEL(PrepareStep);
SCRIMP_CPU_KERNEL(Step);
SCRIMP_CPU_KERNEL(OwnerStep);
SCRIMP_CPU_KERNEL(ConvertState);
SCRIMP_CPU_KERNEL(SumSquares);
