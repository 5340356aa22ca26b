// The bytes that an instruction touches through one operand. Checks work on these, never on single elements.
#pragma once
#include <algorithm>

#include "core.h"

namespace emulator {

enum class Space { UB, L1, L0A, L0B, L0C, L0A_SCALES, L0B_SCALES, GLOBAL };
constexpr int SPACES = 8;
constexpr const char* SPACE_NAMES[SPACES] = {
    "UB", "L1", "L0A", "L0B", "L0C", "the scales of L0A", "the scales of L0B", "global memory"};

enum class Access { READ, WRITE };

inline const char* verb(Access access) { return access == Access::READ ? "reads" : "writes"; }

inline char* bytes_at(const void* address, Int offset = 0) {
  return static_cast<char*>(const_cast<void*>(address)) + offset;
}

// `count` runs of `length` bytes, whose starts are `stride` bytes apart.
struct Footprint {
  Int start, length, count, stride;

  Footprint(const void* address, Int length, Int count = 1, Int stride = 0)
      : start(reinterpret_cast<Int>(address)), length(length), count(count), stride(stride) {}

  bool is_empty() const { return length <= 0 || count <= 0; }
  Int end() const { return start + (count - 1) * stride + length; }

  bool touches(Int from, Int to) const {
    if (to <= start || end() <= from) return false;
    if (stride <= length || from < start + length) return true;
    Int first_run_to_end_after_from = (from - start - length) / stride + 1;
    return start + first_run_to_end_after_from * stride < to;
  }

  // Whether the two share a unit of `granule` bytes, which is a power of two.
  bool overlaps(const Footprint& other, Int granule) const {
    auto other_touches = [&](Int from, Int to) {
      return other.touches(from & -granule, (to + granule - 1) & -granule);
    };
    if (!other_touches(start, end())) return false;
    for (Int run = 0; run < count; run++)
      if (other_touches(start + run * stride, start + run * stride + length)) return true;
    return false;
  }
};

}  // namespace emulator
