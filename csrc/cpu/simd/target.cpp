// Compiled once per SIMD target, with that target's flags and FEDSERVE_TARGET set to its name.
#include "codec.h"
#include "convert.h"
#include "linear.h"
#include "means.h"
#include "order.h"
#include "pairs.h"

#define QUOTE(word) #word
#define NAME(target) QUOTE(target)

namespace fedserve::FEDSERVE_TARGET {

extern const Kernels kernels = {
    NAME(FEDSERVE_TARGET), quantise,          decode,       read,          all_finite,
    weighted_sum,          wide_weighted_sum, row_products, pair_products, means,
    order_statistics,      kSortsHalves,      to_float32,   to_halves,     transpose,
};

}
