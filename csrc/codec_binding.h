// Encoded values to and from NumPy arrays.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <algorithm>

#include "cpu/simd/kernels.h"

namespace fedserve {

class BoundCodec {
 public:
  using Values = pybind11::array_t<float, pybind11::array::c_style>;
  using Bytes = pybind11::array_t<std::uint8_t, pybind11::array::c_style>;

  BoundCodec(const Kernels* kernels, int bits) : kernels_(kernels), bits_(bits) {
    if (bits != 32 && bits != 16 && bits != 8 && bits != 4)
      throw pybind11::value_error("a value has 32, 16, 8 or 4 bits");
  }

  // Keeps the GIL: the event loop calls it for one chunk, and would wait longer to get it back.
  bool decode(const Bytes& data, Values& out) const {
    const size_t count = out.size(), blocks = (count + kBlock - 1) / kBlock;
    if (size_t(data.size()) != (bits_ > 8 ? count * bits_ / 8 : blocks * block_bytes(bits_)))
      throw pybind11::value_error("there must be as many values as the bytes hold");
    return kernels_->decode(data.data(), count, bits_, out.mutable_data());
  }

  // Of the step's first `count` values; the others are taken as they are.
  pybind11::tuple quantise(const Values& step, size_t count, const Bytes& remainder) const {
    const size_t size = step.size(), blocks = (count + kBlock - 1) / kBlock;
    if (bits_ > 8 || count > size || size_t(remainder.size()) != blocks * block_bytes(8))
      throw pybind11::value_error("only blocks quantise, with a remainder for every value");
    Values room(size + kBlock);
    Bytes codes(blocks * block_bytes(bits_)), next_remainder(remainder.size());
    const QuantiseJob job{step.data(),          count,
                          remainder.data(),     room.mutable_data(),
                          codes.mutable_data(), next_remainder.mutable_data()};
    {
      pybind11::gil_scoped_release release;
      kernels_->quantise(job, bits_);
      std::copy(job.step + count, job.step + size, job.taken + count);
    }
    return pybind11::make_tuple(Values(size, job.taken, room), codes, next_remainder);
  }

 private:
  const Kernels* kernels_;
  int bits_;
};

}  // namespace fedserve
