// What a kernel's control flow is compiled against: PyPTO's headers, and a stand-in for the runtime that it calls.
#define __TILE_FWK_AICPU__ 1
#include <csetjmp>
#include <cstdint>

#include "tilefwk/aikernel_data.h"

#include "tilefwk/aicpu_runtime.h"

#include "tilefwk/aicpu_distributed.h"

namespace emulator {

// core.py mirrors these two.
struct Argument {
  uint64_t address;
  int64_t rank;
  const int64_t* shape;
};
struct Scheduler {
  uint64_t* expressions;            // which the control flow fills before each trip
  bool (*run_trip)(uint64_t root);  // returns whether to go on
  void (*renew_slot)(uint64_t slot);
};

template <class Entry>
void follow(Entry entry, const Argument* arguments, int64_t count, const Scheduler* given) {
  using namespace npu::tile_fwk;
  static const Scheduler* scheduler;
  static std::jmp_buf stop;
  scheduler = given;

  RuntimeCallEntryType calls[T_RUNTIME_CALL_MAX];
  for (auto& call : calls) call = [](void*, uint64_t) -> void* { return nullptr; };
  calls[T_RUNTIME_CALL_ROOT_ALLOC] = [](void*, uint64_t) -> void* { return scheduler->expressions; };
  calls[T_RUNTIME_CALL_ROOT_STITCH] = [](void*, uint64_t root) -> void* {
    if (!scheduler->run_trip(root)) std::longjmp(stop, 1);
    return nullptr;
  };
  calls[T_RUNTIME_CALL_SLOT_MARK_NEED_ALLOC] = [](void*, uint64_t slot) -> void* {
    scheduler->renew_slot(slot);
    return nullptr;
  };

  auto* tensors = static_cast<DevTensorData*>(__builtin_alloca(count * sizeof(DevTensorData)));
  for (int64_t index = 0; index < count; index++) {
    tensors[index] = {arguments[index].address};
    tensors[index].shape.dimSize = arguments[index].rank;
    for (int64_t axis = 0; axis < arguments[index].rank; axis++)
      tensors[index].shape.dim[axis] = arguments[index].shape[axis];
  }
  DevStartArgsBase start{};
  start.devTensorList = tensors;
  start.inputTensorSize = count;
  start.syncFlag = 1;  // the cores have started
  int64_t symbols[4096] = {};
  if (!setjmp(stop)) entry(nullptr, symbols, calls, &start);
}

}  // namespace emulator
