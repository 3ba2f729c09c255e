cmake_minimum_required(VERSION 3.18...3.31)
project(fedserve LANGUAGES CXX)

set(PYBIND11_FINDPYTHON ON)
find_package(pybind11 CONFIG REQUIRED)

add_subdirectory(csrc/cpu)

# NO_EXTRAS: link-time optimisation could move code between SIMD targets.
pybind11_add_module(_native NO_EXTRAS csrc/module.cpp)
target_compile_options(_native PRIVATE -Os)
target_link_libraries(_native PRIVATE fedserve_cpu)
install(TARGETS _native LIBRARY DESTINATION fedserve/kernels)

# CuPy compiles these when they are first used.
install(DIRECTORY csrc/cuda/ DESTINATION fedserve/kernels/cuda/sources)
