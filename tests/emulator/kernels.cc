// The CUDA kernels' own source, compiled for the host.
#include "tests/emulator/device.h"
// It needs the above.
#include "kernels/cuda/kernels.cu"  // NOLINT(bugprone-suspicious-include)
