#include "rows.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <system_error>

namespace fedserve {
namespace {

constexpr size_t kStagingFloats = 1 << 20;  // shared between the threads of one call

size_t window_width(size_t spilled, size_t threads) {
  if (!spilled) return SIZE_MAX;
  return std::max<size_t>(kStagingFloats / (threads * spilled * kTile), 2) * kTile;
}

void copy(const Row& row, size_t begin, size_t columns, float* to) {
  size_t left = columns * sizeof(float);
  if (row.file < 0) {
    std::memcpy(to, row.data + begin, left);
    return;
  }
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

WindowReader::WindowReader(std::vector<Row> rows, size_t threads, size_t widest)
    : rows_(std::move(rows)),
      pointers_(rows_.size()),
      spilled_(std::count_if(rows_.begin(), rows_.end(), [](Row row) { return row.file >= 0; })),
      width_(std::min(widest, window_width(spilled_, threads))),
      staging_(std::max(rows_.size() * kLine, spilled_ ? spilled_ * (width_ + kLine) : 0)) {}

Window WindowReader::open(size_t begin, size_t columns) {
  float* unused = staging_.data();
  for (size_t i = 0; i < rows_.size(); ++i) {
    if (rows_[i].file < 0) {
      pointers_[i] = rows_[i].data + begin;
    } else {
      copy(rows_[i], begin, columns, unused);
      pointers_[i] = unused;
      unused += columns + kLine;  // the extra line spreads the rows over the cache's sets
    }
  }
  return {pointers_.data(), rows_.size(), columns};
}

Window WindowReader::open_padded(size_t begin, size_t columns) {
  std::fill_n(staging_.data(), rows_.size() * kLine, 0.0f);
  for (size_t i = 0; i < rows_.size(); ++i) {
    float* line = staging_.data() + i * kLine;
    copy(rows_[i], begin, columns, line);
    pointers_[i] = line;
  }
  return {pointers_.data(), rows_.size(), kLine};
}

}  // namespace fedserve
