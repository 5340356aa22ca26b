// The core's buffers, and what a task may touch of global memory. Every access is announced here before it is made.
#pragma once
#include <vector>

#include "footprint.h"

namespace emulator {

constexpr int POISON = 0xff;  // NaN as any float, -1 as any integer

inline Int ub_capacity() { return (is_950 ? 248 : 192) << 10; }

// core.py mirrors these two.
struct Tensor {
  Int address, size;
  Int readable;      // at least `size`: an argument's storage may go on behind it
  const char* name;  // of an argument; null for PyPTO's workspace
};
struct Output {
  Int address, size, row_length;
  Int first_written, end_written;  // the bytes of a row that were written in any row
};

bool map_buffers();
void start_launch(Int memory_start, Int memory_end, Output* outputs, Int output_count);

// Poisons the buffers, and limits global memory to these tensors.
void start_task(std::vector<Tensor> tensors);

// Ends the task if the access is out of bounds, and reports races.
void announce(Access access, const Footprint& footprint);

// The same for a read of a buffer whose values go unused, and so cannot race.
void announce_unused(const Footprint& footprint);

// The source of a copy, which reads as poison from the end of its tensor on.
class Source {
 public:
  // A matmul's load `may_overrun`: that does not end the task, and is a finding only for an argument.
  explicit Source(const Footprint& footprint, bool may_overrun = false);
  void copy(char* to, const char* from, Int length) const;
  bool holds(const char* from, Int length) const { return reinterpret_cast<Int>(from) + length <= end_; }

 private:
  Int end_;
};

}  // namespace emulator
