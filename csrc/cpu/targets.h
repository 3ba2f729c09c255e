#pragma once

#include <vector>

#include "simd/kernels.h"

namespace fedserve {

// The targets that this CPU can run, fastest first.
std::vector<const Kernels*> available_targets();

}  // namespace fedserve
