#include "rows.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <functional>
#include <system_error>

namespace fedserve {
namespace {

constexpr size_t kStagingFloats = 1 << 20;    // shared between the threads of one call
constexpr size_t kConvertedFloats = 1 << 13;  // that stay in the first-level cache

size_t window_width(const std::vector<Row>& rows, size_t staged, size_t threads) {
  if (!staged) return SIZE_MAX;
  if (std::any_of(rows.begin(), rows.end(), std::mem_fn(&Row::is_converted)))
    return std::max<size_t>(kConvertedFloats / (staged * kTile), 1) * kTile;
  return std::max<size_t>(kStagingFloats / (threads * staged * kTile), 2) * kTile;
}

Format shared_half_format(const std::vector<Row>& rows) {
  const Format format = rows[0].format;
  const bool shared =
      std::all_of(rows.begin(), rows.end(), [&](Row row) { return row.format == format; });
  return shared && format != Format::kFloat64 ? format : Format::kFloat32;
}

// How many rows from `first` on lie side by side in a column-major matrix.
size_t adjacent_rows(const std::vector<Row>& rows, size_t first) {
  const Row& row = rows[first];
  size_t count = 1;
  while (row.stride != 1 && first + count < rows.size() &&
         rows[first + count].stride == row.stride &&
         rows[first + count].data == static_cast<const float*>(row.data) + count)
    ++count;
  return count;
}

void read_spilled(const Row& row, size_t begin, size_t columns, float* to) {
  size_t left = columns * sizeof(float);
  char* bytes = reinterpret_cast<char*>(to);
  off_t offset = row.file_offset + begin * sizeof(float);
  while (left) {
    const ssize_t got = pread(row.file, bytes, left, offset);
    if (got < 0 && errno == EINTR) continue;
    if (got <= 0)
      throw std::system_error(got ? errno : EIO, std::generic_category(),
                              "cannot read a spilled row");
    bytes += got, offset += got, left -= got;
  }
}

}  // namespace

WindowReader::WindowReader(const Kernels* kernels, std::vector<Row> rows, size_t threads,
                           size_t widest, bool halves)
    : kernels_(kernels),
      rows_(std::move(rows)),
      pointers_(rows_.size()),
      format_(halves ? shared_half_format(rows_) : Format::kFloat32),
      staged_(format_ != Format::kFloat32
                  ? 0
                  : std::count_if(rows_.begin(), rows_.end(), std::mem_fn(&Row::is_staged))),
      width_(std::min(widest, window_width(rows_, staged_, threads))),
      staging_(std::max(rows_.size() * kLine, staged_ ? staged_ * (width_ + kLine) : 0)) {}

// Whole lines, or less than one.
void WindowReader::stage(const Row& row, size_t begin, size_t columns, float* to) const {
  if (row.file >= 0) return read_spilled(row, begin, columns, to);
  if (row.format == Format::kFloat32) {
    const float* from = static_cast<const float*>(row.data) + begin * row.stride;
    for (size_t column = 0; column < columns; ++column) to[column] = from[column * row.stride];
    return;
  }
  const size_t size = row.format == Format::kFloat64 ? sizeof(double) : sizeof(std::uint16_t);
  const char* from = static_cast<const char*>(row.data) + begin * size;
  const double* centre = row.centre ? row.centre + begin : nullptr;
  if (columns >= kLine) return kernels_->to_float32(from, row.format, centre, columns, to);
  double line[kLine] = {}, centre_line[kLine] = {};
  std::memcpy(line, from, columns * size);
  if (centre) std::copy_n(centre, columns, centre_line);
  kernels_->to_float32(line, row.format, centre_line, kLine, to);
}

Window WindowReader::open(size_t begin, size_t columns, bool is_last) {
  float* unused = staging_.data();
  const size_t stride = columns + kLine;  // the extra line spreads the rows over the cache's sets
  for (size_t i = 0; i < rows_.size();) {
    const Row& row = rows_[i];
    const float* values = static_cast<const float*>(row.data);
    if (!staged_ || !row.is_staged()) {
      pointers_[i++] = values + (format_ == Format::kFloat32 ? begin : begin / 2);
      continue;
    }
    // A transposition reads past its columns, so it stays clear of the last ones.
    const size_t count = adjacent_rows(rows_, i), done = count > 1 ? columns - is_last * kLine : 0;
    if (done)
      kernels_->transpose(values + begin * row.stride, row.stride, count, done, unused, stride);
    for (const size_t end = i + count; i < end; unused += stride) {
      if (done < columns) stage(rows_[i], begin + done, columns - done, unused + done);
      pointers_[i++] = unused;
    }
  }
  return {pointers_.data(), rows_.size(), columns, format_};
}

Window WindowReader::open_padded(size_t begin, size_t columns) {
  std::fill_n(staging_.data(), rows_.size() * kLine, 0.0f);
  for (size_t i = 0; i < rows_.size(); ++i) {
    float* line = staging_.data() + i * kLine;
    stage(rows_[i], begin, columns, line);
    pointers_[i] = line;
  }
  return {pointers_.data(), rows_.size(), kLine};
}

}  // namespace fedserve
