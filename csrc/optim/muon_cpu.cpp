#include "core/cpu_tile.h"
// The tile comes first, and the entry points last.
#include "optim/muon.h"

#include "core/cpu_kernel.h"

SCRIMP_CPU_KERNEL(Momentum);
SCRIMP_CPU_KERNEL(MatrixNorm);
SCRIMP_CPU_KERNEL(Normalize);
