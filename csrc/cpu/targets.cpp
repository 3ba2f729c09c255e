#include "targets.h"

#include <utility>

namespace fedserve {

namespace baseline {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace avx512 {
extern const Kernels kernels;
}
namespace avx512_intel {
extern const Kernels kernels;
}

std::vector<const Kernels*> available_targets() {
  std::vector<const Kernels*> targets;
#if defined(FEDSERVE_X86_TARGETS)
  // Every feature that CMakeLists.txt enables for a target is checked here.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl")) {
      targets = {&avx512::kernels, &avx512_intel::kernels};
      if (__builtin_cpu_is("intel")) std::swap(targets[0], targets[1]);
    }
    targets.push_back(&avx2::kernels);
  }
#endif
  targets.push_back(&baseline::kernels);
  return targets;
}

}  // namespace fedserve
