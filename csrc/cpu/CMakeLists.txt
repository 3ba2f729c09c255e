# The CPU primitives as a static library, with no Python in it.
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
add_compile_options(-Wall -Wextra)
find_package(Threads REQUIRED)

add_library(fedserve_cpu STATIC matrix.cpp pair_products.cpp rows.cpp sort_plan.cpp targets.cpp)
target_compile_features(fedserve_cpu PUBLIC cxx_std_17)
target_include_directories(fedserve_cpu INTERFACE ..)
target_link_libraries(fedserve_cpu PUBLIC Threads::Threads)

# targets.cpp checks at run time each feature that is enabled here.
function(add_simd_target name)
  add_library(simd_${name} OBJECT simd/target.cpp)
  target_compile_definitions(simd_${name} PRIVATE FEDSERVE_TARGET=${name})
  target_compile_options(simd_${name} PRIVATE $<$<NOT:$<CONFIG:Debug>>:-O2> -ffp-contract=fast ${ARGN})
  target_sources(fedserve_cpu PRIVATE $<TARGET_OBJECTS:simd_${name}>)
endfunction()

add_simd_target(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|amd64|AMD64")
  add_simd_target(avx2 -mavx2 -mfma)
  set(avx512 -mavx2 -mfma -mavx512f -mavx512dq -mavx512vl)
  add_simd_target(avx512 ${avx512})
  add_simd_target(avx512_intel ${avx512} -DFEDSERVE_XOR_MAXIMUM)
  target_compile_definitions(fedserve_cpu PRIVATE FEDSERVE_X86_TARGETS)
endif()
