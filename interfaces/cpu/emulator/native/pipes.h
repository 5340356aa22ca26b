// The order that flags and barriers give a core's pipes, and the accesses that nothing orders.
#pragma once
#include "footprint.h"

namespace emulator {

void reset_pipes();
void report_flags_left_set();

// Starts an instruction. The accesses that follow are its own.
void issue(Pipe pipe, const char* name);

// Records the access, and reports a race with each earlier one that may not have finished.
void check_order(Space space, Access access, const Footprint& footprint);

}  // namespace emulator
