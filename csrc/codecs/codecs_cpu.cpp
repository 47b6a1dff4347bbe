#include "core/cpu_tile.h"
// The tile comes first, and the entry points last.
#include "codecs/kernels.h"

#include "core/cpu_kernel.h"

SCRIMP_CPU_KERNEL(Encode);
SCRIMP_CPU_KERNEL(Decode);
SCRIMP_CPU_KERNEL(DecodeAdd);
SCRIMP_CPU_KERNEL(ColumnSquares);
