// What every leaf is compiled against. It is precompiled, since it is far longer than a leaf.

// The chip's compiler includes these unasked.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <limits>
#include <tuple>

#include "intrinsics.h"
#if __NPU_ARCH__ == 3510
#include "intrinsics_950.h"
#endif

// headers.py writes this.
#include "declared_intrinsics.h"

#define __TILE_FWK_AICORE__ 1
#include "TileOpImpl.h"
#include "tilefwk/aicpu_common.h"

namespace emulator {

// Hands a leaf its task in PyPTO's own structures.
template <class Contexts, class Unused>
void enter(void (*leaf)(CoreFuncParam*, int64_t, Contexts*, Unused*), const Call* call) {
  npu::tile_fwk::DynFuncData trip{};
  trip.exprTbl = call->expressions;
  trip.rawTensorDesc = reinterpret_cast<npu::tile_fwk::DevRawTensorDesc*>(call->locations);
  trip.rawTensorAddr = call->addresses;
  trip.workspaceAddr = call->workspace;
  CoreFuncParam task{};
  task.funcData = &trip;
  task.opAttrs = call->attributes;
  task.exprTbl = call->expressions;
  leaf(&task, call->stack, nullptr, nullptr);
}

}  // namespace emulator
