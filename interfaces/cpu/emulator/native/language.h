// The keywords, types and constants that the chip's compiler adds to C++.
#pragma once
#include <type_traits>

#include "floats.h"

// Address spaces and qualifiers mean nothing here.
#define __gm__
#define __ubuf__
#define __cbuf__
#define __ca__
#define __cb__
#define __cc__
#define __fbuf__
#define __biasbuf__
#define __tf__
#define __in__
#define __out__
#define __aicore__
#define __global__
#define __cce_get_tile_ptr(x) (x)

using half = emulator::Fp16;
using bfloat16_t = emulator::Bf16;
using float16_t = half;
using float32_t = float;

enum atomic_t { ATOMIC_S32, ATOMIC_SUM };
enum pipe_t { PIPE_S, PIPE_V, PIPE_M, PIPE_MTE1, PIPE_MTE2, PIPE_MTE3, PIPE_ALL, PIPE_FIX };
enum event_t { EVENT_ID0, EVENT_ID1, EVENT_ID2, EVENT_ID3, EVENT_ID4, EVENT_ID5, EVENT_ID6, EVENT_ID7 };
enum QuantMode_t {
  NoQuant,
  F322F16,
  VQF322HIF8_PRE,
  QF322HIF8_PRE,
  VQF322HIF8_PRE_HYBRID,
  QF322HIF8_PRE_HYBRID,
  VREQ8,
  REQ8,
  VDEQF16,
  DEQF16,
  VSHIFTS322S16,
  SHIFTS322S16,
  VQF322FP8_PRE,
  QF322FP8_PRE,
  VQF322F32_PRE,
  QF322F32_PRE,
  F322BF16,
  VQF162B8_PRE,
  QF162B8_PRE,
  VQF322B8_PRE,
  QF322B8_PRE,
  VQF322F16_PRE,
  QF322F16_PRE,
  VQF322BF16_PRE,
  QF322BF16_PRE,
  VQS322BF16_PRE,
  QS322BF16_PRE
};
enum cache_line_t { SINGLE_CACHE_LINE, ENTIRE_DATA_CACHE, CACHELINE_OUT };
enum mem_dsb_t { DSB_ALL, DSB_DDR, DSB_UB };
enum pad_t { PAD_NONE };
enum ub_addr8_t { VA0, VA1, VA2, VA3, VA4, VA5, VA6, VA7 };
enum Order_t { VALUE_INDEX, INDEX_VALUE, ONLY_VALUE, ONLY_INDEX };
enum addr_cal_mode_t { inc, dec };
namespace __cce_scalar {
using ::addr_cal_mode_t;
}

template <class A, class B>
constexpr std::common_type_t<A, B> min(A a, B b) {
  return a < b ? a : b;
}
template <class A, class B>
constexpr std::common_type_t<A, B> max(A a, B b) {
  return a < b ? b : a;
}
