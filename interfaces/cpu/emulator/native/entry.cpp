// What core.py calls.
#include "memory.h"
#include "pipes.h"
#include "report.h"

namespace emulator {

bool is_950;
Registers registers;

extern "C" {

bool emulator_start(bool as_950) {
  is_950 = as_950;
  return map_buffers();
}

Statistics* emulator_start_launch(Reporter reporter, Int memory_start, Int memory_end, Output* outputs, Int count) {
  start_reporting(reporter);
  start_launch(memory_start, memory_end, outputs, count);
  return &statistics;
}

// Runs a leaf that may touch the `operands` among `tensors`. Returns whether it reached its end.
bool emulator_run_task(void (*leaf)(const Call*), const Call* call, const Tensor* tensors, const Int* operands,
                       Int count) {
  std::vector<Tensor> allowed;
  for (Int index = 0; index < count; index++) allowed.push_back(tensors[operands[index]]);
  start_task(std::move(allowed));
  reset_pipes();
  report_for_leaf(reinterpret_cast<const void*>(leaf));
  registers = {};
  try {
    leaf(call);
  } catch (const TaskEnded&) {
    return false;
  }
  report_flags_left_set();
  if (registers.mask_counts || ~registers.mask[0] || ~registers.mask[1])
    report(kind::SUSPECT, "the vector mask is left changed");
  return true;
}
}

}  // namespace emulator
