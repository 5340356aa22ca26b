// The types and constants that the chip's compiler adds for a 950.
#pragma once
#include "intrinsics.h"
#include "simd.h"

namespace emulator::simd {

template <class Lane>
struct Typed {
  using Element = Lane;
  Register content;

  Typed() = default;
  template <class Other>
  explicit Typed(const Typed<Other>& same_bits) : content(same_bits.content) {}
};

template <class Typed, class Element>
Vector::Vector(const Typed& typed) : Vector(const_cast<Register&>(typed.content), type_of<Element>) {}

// A type of which only the bits move.
template <int>
struct Opaque {
  uint8_t bits;
};

}  // namespace emulator::simd

using float8_e4m3_t = emulator::E4m3;
using float8_e5m2_t = emulator::simd::Opaque<0>;
using float8_e8m0_t = emulator::simd::Opaque<1>;
using hifloat8_t = emulator::simd::Opaque<2>;
using float4_e1m2x2_t = emulator::simd::Opaque<3>;
using float4_e2m1x2_t = emulator::simd::Opaque<4>;

using vector_f32 = emulator::simd::Typed<float>;
using vector_f16 = emulator::simd::Typed<half>;
using vector_bf16 = emulator::simd::Typed<bfloat16_t>;
using vector_s8 = emulator::simd::Typed<int8_t>;
using vector_u8 = emulator::simd::Typed<uint8_t>;
using vector_s16 = emulator::simd::Typed<int16_t>;
using vector_u16 = emulator::simd::Typed<uint16_t>;
using vector_s32 = emulator::simd::Typed<int32_t>;
using vector_u32 = emulator::simd::Typed<uint32_t>;
using vector_s64 = emulator::simd::Typed<int64_t>;
using vector_u64 = emulator::simd::Typed<uint64_t>;
using vector_f8e4m3 = emulator::simd::Typed<float8_e4m3_t>;
using vector_f8e5m2 = emulator::simd::Typed<float8_e5m2_t>;
using vector_f8e8m0 = emulator::simd::Typed<float8_e8m0_t>;
using vector_hif8 = emulator::simd::Typed<hifloat8_t>;
using vector_f4e1m2x2 = emulator::simd::Typed<float4_e1m2x2_t>;
using vector_f4e2m1x2 = emulator::simd::Typed<float4_e2m1x2_t>;
using vector_bool = emulator::simd::Predicate;
struct vector_align {};  // holds the tail of an unaligned access, which takes effect at once here
struct vector_address {};

#define __VEC_SCOPE__ if (emulator::barrier(emulator::Pipe::V), true)
#define __ssbuf__
#define __simt_vf__
#define __simt_callee__
#define LAUNCH_BOUND(threads)

constexpr unsigned CCE_VL = 256, ELE_CNT_B8 = 256, ELE_CNT_B16 = 128, ELE_CNT_B32 = 64, ELE_CNT_B64 = 32;

// How a load spreads memory over the lanes, and how a store packs them. Each run of B8, B16 and B32 is in that order.
// clang-format off
#define EMULATOR_LOAD_MODES(X) \
  X(NORM) X(US) X(PK) X(BLK) X(BRC_B8) X(BRC_B16) X(BRC_B32) X(UNPK_B8) X(UNPK_B16) X(UNPK_B32) X(UNPK4_B8) \
  X(DINTLV_B8) X(DINTLV_B16) X(DINTLV_B32) X(E2B_B16) X(E2B_B32)
#define EMULATOR_STORE_MODES(X) \
  X(NORM_B8) X(NORM_B16) X(NORM_B32) X(ONEPT_B8) X(ONEPT_B16) X(ONEPT_B32) X(PK_B16) X(PK_B32) X(PK_B64) \
  X(PK4_B32) X(INTLV_B8) X(INTLV_B16) X(INTLV_B32)
// clang-format on
#define EMULATOR_ENUMERATOR(name) DIST_##name,
#define EMULATOR_LOAD_MODE(name) constexpr std::integral_constant<Dist, Dist::DIST_##name> name;
#define EMULATOR_STORE_MODE(name) constexpr std::integral_constant<DistVST, DistVST::DIST_##name> name;
enum class Dist { EMULATOR_LOAD_MODES(EMULATOR_ENUMERATOR) };
enum class DistVST { EMULATOR_STORE_MODES(EMULATOR_ENUMERATOR) };
EMULATOR_LOAD_MODES(EMULATOR_LOAD_MODE)
EMULATOR_STORE_MODES(EMULATOR_STORE_MODE)

namespace __cce_simd {
#define EMULATOR_ROUNDING(letter, kind)                                                             \
  using Round##letter##Type = std::integral_constant<emulator::Rounding, emulator::Rounding::kind>; \
  constexpr Round##letter##Type ROUND_##letter;
EMULATOR_ROUNDING(R, EVEN)
EMULATOR_ROUNDING(A, AWAY)
EMULATOR_ROUNDING(F, FLOOR)
EMULATOR_ROUNDING(C, CEILING)
EMULATOR_ROUNDING(Z, TRUNCATE)
EMULATOR_ROUNDING(O, ODD)
}  // namespace __cce_simd
using namespace __cce_simd;

enum class Spr { AR = 74 };
constexpr Spr SPR_AR = Spr::AR;
enum post_update_t { POST_UPDATE };
enum inactive_lanes_t { MODE_ZEROING, MODE_MERGING };
enum squeeze_mode_t { MODE_STORED };
enum saturation_t { RS_DISABLE, RS_ENABLE };
enum part_t { PART_EVEN, PART_ODD, PART_P0 = 0, PART_P1, PART_P2, PART_P3 };
enum lane_count_t {
  PAT_ALLF = 0,
  PAT_VL1 = 1,
  PAT_VL2 = 2,
  PAT_VL4 = 4,
  PAT_VL8 = 8,
  PAT_VL16 = 16,
  PAT_VL32 = 32,
  PAT_VL64 = 64,
  PAT_VL128 = 128,
  PAT_H = -1,
  PAT_ALL = 256
};
enum position_t { POS_LOWEST };
enum half_t { LOWER, HIGHER };
enum step_t { INC_ORDER = 1, DEC_ORDER = -1 };
enum memory_barrier_t { VST_VLD, VLD_VST, VST_VST, VV_ALL };
enum histogram_bin_t { Bin_N0, Bin_N1 };
enum class atomic_type_t { ATOMIC_NONE };

// Of the chip's threads, which our kernels do not use. The headers only need the names.
namespace cce {
struct dim3 {
  uint32_t x, y, z;
};
template <auto Function, class... Arguments>
void async_invoke(dim3, Arguments...) {
  emulator::not_emulated("a function that runs in threads");
}
}  // namespace cce
constexpr cce::dim3 threadIdx{};
