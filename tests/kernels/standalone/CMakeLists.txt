# The kernels without Python, for sanitizers and for other CPUs under emulation.
cmake_minimum_required(VERSION 3.18...3.31)
project(check_kernels LANGUAGES CXX)

add_subdirectory(../../../csrc/cpu cpu)
add_executable(check_kernels check_kernels.cpp)
target_link_libraries(check_kernels PRIVATE fedserve_cpu)
