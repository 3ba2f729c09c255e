#pragma once

#include <vector>

#include "simd/kernels.h"

namespace fedserve {

// The steps that take n values, sorted in blocks of kRowBlock, to where the wanted ranks are right.
std::vector<SortStep> plan_sort(size_t n, const std::vector<RankRange>& wanted);

// OrderJob's `groups`, if the median's shortcut serves these ranks; else zero.
size_t median_groups(size_t n, const std::vector<RankRange>& wanted);

}  // namespace fedserve
