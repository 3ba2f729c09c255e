// fedserve.kernels._native: NumPy arrays in and out of the CPU primitives, with the GIL released.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <string>
#include <system_error>
#include <tuple>

#include "codec_binding.h"
#include "cpu/matrix.h"
#include "cpu/targets.h"

namespace py = pybind11;
using namespace fedserve;
using namespace py::literals;

namespace {

using Vector = py::array_t<float, py::array::c_style>;
using Doubles = py::array_t<double, py::array::c_style | py::array::forcecast>;
using MappedFile = std::tuple<std::uintptr_t, size_t, int>;  // address, bytes, descriptor

const Kernels* find_target(const std::string& name) {
  for (const Kernels* target : available_targets())
    if (name == target->name) return target;
  throw py::value_error("this CPU cannot run the target " + name);
}

template <class Work>
auto unlocked(Work work) {
  py::gil_scoped_release release;
  return work();
}

class BoundMatrix {
 public:
  BoundMatrix(const py::iterable& rows, const std::string& target, size_t threads,
              std::vector<MappedFile> files, bool convert, std::optional<Doubles> centre, bool wide)
      : owners_(rows), files_(std::move(files)), centre_(std::move(centre)) {
    if (owners_.empty() || !threads) throw py::value_error("a matrix needs a row and a thread");
    matrix_ = {{}, py::len(owners_[0]), find_target(target), threads, wide};
    if (centre_ && size_t(centre_->size()) != matrix_.d)
      throw py::value_error("the centre must be as long as a row");
    for (py::handle row : owners_) matrix_.rows.push_back(convert ? describe(row) : locate(row));
  }

  std::uint32_t read() const {
    return unlocked([&] { return matrix_.read(); });
  }

  std::optional<size_t> first_non_finite() const {
    return unlocked([&] { return matrix_.first_non_finite(0); });
  }

  std::vector<Vector> copy_rows() const {
    std::vector<Vector> out = new_vectors(matrix_.rows.size());
    const std::vector<float*> to = addresses(out);
    unlocked([&] { matrix_.copy_rows(to); });
    return out;
  }

  Vector weighted_sum(const Doubles& weights) const {
    const double* each = one_per_row(weights);
    Vector out = new_vectors(1)[0];
    float* to = out.mutable_data();
    unlocked([&] { matrix_.weighted_sum(each, to); });
    return out;
  }

  std::optional<std::vector<Vector>> means(const Doubles& weights, const py::object& centre) const {
    if (weights.ndim() != 2 || size_t(weights.shape(1)) != matrix_.rows.size())
      throw py::value_error("each mean must have one weight for each row");
    const Row from = locate(centre);
    std::vector<Vector> out = new_vectors(weights.shape(0));
    const std::vector<float*> to = addresses(out);
    const double* each = weights.data();
    if (!unlocked([&] { return matrix_.means(each, from, to); })) return std::nullopt;
    return out;
  }

  Doubles row_products(const py::object& other, bool difference) const {
    const auto row = other.is_none() ? std::nullopt : std::optional(locate(other));
    Doubles out(matrix_.rows.size());
    double* to = out.mutable_data();
    unlocked([&] { matrix_.row_products(row, product(difference), to); });
    return out;
  }

  Doubles pair_products(bool difference) const {
    Doubles out({matrix_.rows.size(), matrix_.rows.size()});
    double* to = out.mutable_data();
    unlocked([&] { matrix_.pair_products(product(difference), to); });
    return out;
  }

  std::vector<Vector> order_statistics(const std::vector<std::pair<size_t, size_t>>& ranks,
                                       size_t keep, const std::optional<Doubles>& weights,
                                       const py::object& distances) const {
    const double* each = weights ? one_per_row(*weights) : nullptr;
    std::vector<RankRange> ranges;
    for (auto [start, stop] : ranks) ranges.push_back({start, stop});
    std::vector<Vector> out = new_vectors(ranges.size() + (keep > 0) + weights.has_value());
    const std::vector<float*> to = addresses(out);
    double* pairs = distances.is_none() ? nullptr : square(distances);
    unlocked([&] { matrix_.order_statistics(ranges, keep, each, to, pairs); });
    return out;
  }

 private:
  static Product product(bool difference) {
    return difference ? Product::kDifference : Product::kDot;
  }

  static std::vector<float*> addresses(std::vector<Vector>& vectors) {
    std::vector<float*> all;
    for (Vector& vector : vectors) all.push_back(vector.mutable_data());
    return all;
  }

  py::array vector_of_d(py::handle object) const {
    const auto array = py::reinterpret_borrow<py::array>(object);
    if (!py::isinstance<py::array>(object) || array.ndim() != 1 ||
        size_t(array.size()) != matrix_.d)
      throw py::value_error("every row must be a vector of " + std::to_string(matrix_.d) +
                            " values");
    return array;
  }

  // A row that is converted as it is read. bfloat16 comes as uint16.
  Row describe(py::handle object) const {
    const py::array array = vector_of_d(object);
    const py::ssize_t step = matrix_.d > 1 ? array.strides(0) : array.itemsize();
    const char type = array.dtype().char_();
    Row row{array.data()};
    row.format = type == 'e'   ? Format::kFloat16
                 : type == 'H' ? Format::kBfloat16
                 : type == 'd' ? Format::kFloat64
                               : Format::kFloat32;
    if (type == 'd' && centre_) row.centre = centre_->data();
    if (type == 'f' && step > 0 && step % sizeof(float) == 0)
      row.stride = step / sizeof(float);
    else if (row.format == Format::kFloat32 || step != array.itemsize())
      throw py::value_error(
          "a row must be float32 in ascending order, or another float and contiguous");
    return row;
  }

  Row locate(py::handle object) const {
    if (!Vector::check_(object)) throw py::value_error("a row must be a contiguous float32 array");
    const py::array array = vector_of_d(object);
    const auto address = reinterpret_cast<std::uintptr_t>(array.data());
    Row row{array.data()};
    for (auto [start, bytes, file] : files_)
      if (address - start < bytes) row.file = file, row.file_offset = address - start;
    return row;
  }

  const double* one_per_row(const Doubles& weights) const {
    if (weights.ndim() != 1 || size_t(weights.size()) != matrix_.rows.size())
      throw py::value_error("there must be one weight for each row");
    return weights.data();
  }

  double* square(py::handle object) const {
    const size_t n = matrix_.rows.size();
    if (!Doubles::check_(object) || size_t(py::reinterpret_borrow<Doubles>(object).size()) != n * n)
      throw py::value_error(
          "distances need a contiguous float64 array with a place for each pair of rows");
    return py::reinterpret_borrow<Doubles>(object).mutable_data();
  }

  // Each starts on a cache line and has room to end on one, as the kernels need. They share one
  // allocation, which malloc can reuse whole instead of handing its pages back between rounds.
  std::vector<Vector> new_vectors(size_t count) const {
    const size_t stride = round_up(matrix_.d, kLine);
    Vector room(count * stride + kLine);
    const float* first = next_line(room.mutable_data());
    std::vector<Vector> vectors;
    for (size_t i = 0; i < count; ++i) vectors.emplace_back(matrix_.d, first + i * stride, room);
    return vectors;
  }

  py::tuple owners_;
  std::vector<MappedFile> files_;
  std::optional<Doubles> centre_;
  Matrix matrix_;
};

py::array_t<std::uint16_t> to_halves(const Vector& vector, const std::string& target,
                                     bool bfloat16) {
  const size_t size = vector.size();
  const Kernels* kernels = find_target(target);
  py::array_t<std::uint16_t> room(round_up(size, kLine));
  const Row row{vector.data()};
  std::uint16_t* to = room.mutable_data();
  unlocked([&] {
    WindowReader(kernels, {row}, 1).for_each(0, size, [&](Window window, size_t column) {
      kernels->to_halves(window.rows[0], bfloat16 ? Format::kBfloat16 : Format::kFloat16,
                         window.columns, to + column);
    });
  });
  return py::array_t<std::uint16_t>(size, to, room);
}

void translate(std::exception_ptr failure) {
  auto error = [](const char* name) { return py::module_::import("fedserve.errors").attr(name); };
  try {
    if (failure) std::rethrow_exception(failure);
  } catch (const NonFiniteRow& bad) {
    py::set_error(py::object(error("NonFiniteRow")), py::int_(bad.row));
  } catch (const std::system_error& fault) {
    py::set_error(py::object(error("DeviceError")), fault.what());
  }
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  py::register_local_exception_translator(translate);
  module.def("targets", [] {
    std::vector<std::string> names;
    for (const Kernels* target : available_targets()) names.push_back(target->name);
    return names;
  });
  py::class_<BoundCodec>(module, "Codec")
      .def(py::init([](const std::string& target, int bits) {
        return BoundCodec(find_target(target), bits);
      }))
      .def("quantise", &BoundCodec::quantise, "step"_a, "count"_a, "remainder"_a)
      .def("decode", &BoundCodec::decode, "data"_a, "out"_a.noconvert());
  module.def("to_halves", to_halves, "vector"_a, "target"_a, "bfloat16"_a);
  py::class_<BoundMatrix>(module, "Matrix")
      .def(py::init<const py::iterable&, const std::string&, size_t, std::vector<MappedFile>, bool,
                    std::optional<Doubles>, bool>(),
           "rows"_a, "target"_a, "threads"_a, "files"_a, "convert"_a = false,
           "centre"_a = py::none(), "wide"_a = false)
      .def("copy_rows", &BoundMatrix::copy_rows)
      .def("read", &BoundMatrix::read)
      .def("first_non_finite", &BoundMatrix::first_non_finite)
      .def("weighted_sum", &BoundMatrix::weighted_sum, "weights"_a)
      .def("means", &BoundMatrix::means, "weights"_a, "centre"_a)
      .def("row_products", &BoundMatrix::row_products, "other"_a, "difference"_a)
      .def("pair_products", &BoundMatrix::pair_products, "difference"_a)
      .def("order_statistics", &BoundMatrix::order_statistics, "ranges"_a, "keep"_a, "weights"_a,
           "distances"_a = py::none());
}
