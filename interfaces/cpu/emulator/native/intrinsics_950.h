// The intrinsics that the chip's compiler adds for a 950. Each decodes its arguments for core.h or simd.h.
#pragma once
#include "language_950.h"

namespace simd = emulator::simd;
using Lanes950 = simd::Vector;
using Mask950 = const vector_bool&;

// Predicates, for lanes of so many bits.
#define EMULATOR_PREDICATES(bits)                                                                 \
  inline vector_bool plt_b##bits(uint32_t& remaining, post_update_t) {                            \
    vector_bool active = simd::first_lanes(remaining, bits / 8);                                  \
    remaining -= min(remaining, CCE_VL * 8 / bits);                                               \
    return active;                                                                                \
  }                                                                                               \
  inline vector_bool pset_b##bits(lane_count_t count) {                                           \
    return simd::first_lanes(count == PAT_H ? 1024 / bits : count, bits / 8);                     \
  }                                                                                               \
  inline vector_bool pge_b##bits(lane_count_t count) { return pset_b##bits(count); }              \
  inline void pintlv_b##bits(vector_bool& low, vector_bool& high, Mask950 left, Mask950 right) {  \
    simd::interleave(low, high, left, right, bits / 8, false);                                    \
  }                                                                                               \
  inline void pdintlv_b##bits(vector_bool& low, vector_bool& high, Mask950 left, Mask950 right) { \
    simd::interleave(low, high, left, right, bits / 8, true);                                     \
  }
EMULATOR_PREDICATES(8)
EMULATOR_PREDICATES(16)
EMULATOR_PREDICATES(32)

#define EMULATOR_LOGIC(name, op)                                                                                    \
  inline void p##name(vector_bool& out, Mask950 left, Mask950 right, Mask950 mask) {                                \
    out = simd::combine(simd::Logic::op, left, right, mask);                                                        \
  }                                                                                                                 \
  inline void v##name(Lanes950 out, Lanes950 left, Lanes950 right, Mask950 mask, inactive_lanes_t = MODE_ZEROING) { \
    simd::compute(simd::Logic::op, out, left, right, mask);                                                         \
  }
EMULATOR_LOGIC(and, AND)
EMULATOR_LOGIC(or, OR)
EMULATOR_LOGIC(xor, XOR)
inline void pnot(vector_bool& out, Mask950 in, Mask950 mask) { out = simd::combine(simd::Logic::NOT, in, in, mask); }
inline void punpack(vector_bool& out, Mask950 in, half_t half) { out = simd::widened_half(in, half == HIGHER); }

// Loads and stores. An offset counts elements, and that of a predicate bytes. With POST_UPDATE, it moves the pointer.
inline void plds(vector_bool& out, const void* from, int32_t offset, Dist mode) {
  simd::load(out, static_cast<const char*>(from) + offset, mode == US);
}
inline void psts(Mask950 in, const void* to, int32_t offset, Dist mode) {
  simd::store(in, static_cast<const char*>(to) + offset, mode == PK);
}
template <class Element>
void psts(Mask950 in, Element*& to, int32_t offset, Dist mode, post_update_t) {
  psts(in, to, 0, mode);
  to = reinterpret_cast<Element*>(reinterpret_cast<char*>(to) + offset);
}

namespace emulator::simd {

inline void load_in_mode(Vector out, const void* from, Dist mode) {
  auto size_since = [&](Dist of_bytes) { return 1 << (int(mode) - int(of_bytes)); };
  if (mode == NORM) return load(out, from, Spread::PLAIN, 1);
  if (mode == BLK) return load(out, from, Spread::ONE_BLOCK, 1);
  if (mode >= BRC_B8 && mode <= BRC_B32) return load(out, from, Spread::ONE_ELEMENT, size_since(BRC_B8));
  if (mode >= UNPK_B8 && mode <= UNPK_B32) return load(out, from, Spread::TWICE_AS_WIDE, size_since(UNPK_B8));
  if (mode == UNPK4_B8) return load(out, from, Spread::FOUR_TIMES_AS_WIDE, 1);
  if (mode >= E2B_B16) return load(out, from, Spread::TO_BLOCKS, 2 * size_since(E2B_B16));
  not_emulated("vlds in this mode");
}

inline void store_in_mode(Vector in, const void* to, DistVST mode, const Predicate& mask) {
  Int size = 1 << int(mode) % 3;
  if (mode <= NORM_B32) return store(in, to, size, size, mask);
  if (mode <= ONEPT_B32) return store_first(in, to, size);
  if (mode == PK_B16) return store(in, to, 2, 1, mask);
  if (mode == PK_B32) return store(in, to, 4, 2, mask);
  if (mode == PK4_B32) return store(in, to, 4, 1, mask);
  not_emulated("vsts in this mode");
}

inline void configure(Conversion& conversion, Rounding rounding) { conversion.rounding = rounding; }
inline void configure(Conversion& conversion, saturation_t saturation) { conversion.saturates = saturation; }
inline void configure(Conversion& conversion, part_t part) { conversion.part = part; }
inline void configure(Conversion&, inactive_lanes_t lanes) {
  if (lanes == MODE_MERGING) not_emulated("vcvt that merges");
}

}  // namespace emulator::simd

template <class Element>
void vlds(Lanes950 out, Element* from, int32_t offset, Dist mode) {
  simd::load_in_mode(out, from + offset, mode);
}
template <class Element>
void vlds(Lanes950 out, Element*& from, int32_t offset, Dist mode, post_update_t) {
  simd::load_in_mode(out, from, mode);
  from += offset;
}
template <class Element>
void vlds(Lanes950 even, Lanes950 odd, Element* from, int32_t offset, Dist mode) {
  Int size = 1 << (int(mode) - int(Dist::DIST_DINTLV_B8));
  simd::load(even, from + offset, simd::Spread::EVEN, size);
  simd::load(odd, from + offset, simd::Spread::ODD, size);
}
template <class Element>
void vsts(Lanes950 in, Element* to, int32_t offset, ::DistVST mode, Mask950 mask) {
  simd::store_in_mode(in, to + offset, mode, mask);
}
template <class Element>
void vsts(Lanes950 in, Element*& to, int32_t offset, ::DistVST mode, Mask950 mask, post_update_t) {
  simd::store_in_mode(in, to, mode, mask);
  to += offset;
}

// Unaligned loads and stores, with the instructions that open and close a run of them.
inline void vldas(vector_align&, const void*) {}
template <class Element>
void vldus(Lanes950 out, vector_align&, Element* from) {
  simd::load(out, from, simd::Spread::UNALIGNED, sizeof(Element));
}
template <class Element>
void vstus(vector_align&, uint32_t count, Lanes950 in, Element*& to, post_update_t) {
  simd::store_first(in, to, count * sizeof(Element));
  to += count;
}
template <class Element>
void vstus(vector_align&, uint32_t count, Lanes950 in, Element* to) {
  simd::store_first(in, to, count * sizeof(Element));
}
template <class Element>
void vstas(vector_align&, Element*, int32_t, post_update_t = POST_UPDATE) {}
inline void sprclr(Spr) { simd::start_appending(); }
inline void vsqz(Lanes950 out, Lanes950 in, Mask950 mask, squeeze_mode_t) { simd::squeeze(out, in, mask); }
inline void vstur(vector_align&, Lanes950 in, const void* to, post_update_t) { simd::append_squeezed(in, to); }
inline void vstar(vector_align&, const void*) {}
inline void mem_bar(memory_barrier_t kind) {
  if (kind == VST_VLD || kind == VV_ALL) emulator::barrier(emulator::Pipe::V);
}

// Arithmetic.
#define EMULATOR_SIMD_PAIR(name, op)                                                                                   \
  inline void name(Lanes950 out, Lanes950 left, Lanes950 right, Mask950 mask, inactive_lanes_t lanes = MODE_ZEROING) { \
    simd::compute(emulator::Arithmetic::op, out, left, right, mask, lanes);                                            \
  }                                                                                                                    \
  inline void name##s(Lanes950 out, Lanes950 left, double right, Mask950 mask,                                         \
                      inactive_lanes_t lanes = MODE_ZEROING) {                                                         \
    simd::compute(emulator::Arithmetic::op, out, left, right, mask, lanes);                                            \
  }
EMULATOR_SIMD_PAIR(vadd, ADD)
EMULATOR_SIMD_PAIR(vsub, SUBTRACT)
EMULATOR_SIMD_PAIR(vmul, MULTIPLY)
EMULATOR_SIMD_PAIR(vdiv, DIVIDE)
EMULATOR_SIMD_PAIR(vmax, MAX)
EMULATOR_SIMD_PAIR(vmin, MIN)

#define EMULATOR_SIMD_FUNCTION(name, op, right)                                                      \
  inline void name(Lanes950 out, Lanes950 in, Mask950 mask, inactive_lanes_t lanes = MODE_ZEROING) { \
    simd::compute(emulator::Arithmetic::op, out, in, right, mask, lanes);                            \
  }
EMULATOR_SIMD_FUNCTION(vabs, ABS, 0.)
EMULATOR_SIMD_FUNCTION(vexp, EXP, 0.)
EMULATOR_SIMD_FUNCTION(vln, LOG, 0.)
EMULATOR_SIMD_FUNCTION(vsqrt, SQRT, 0.)
EMULATOR_SIMD_FUNCTION(vneg, MULTIPLY, -1.)
EMULATOR_SIMD_FUNCTION(vrelu, MAX, 0.)

#define EMULATOR_SIMD_REDUCTION(suffix, op)                                                           \
  inline void vc##suffix(Lanes950 out, Lanes950 in, Mask950 mask, inactive_lanes_t = MODE_ZEROING) {  \
    simd::reduce(emulator::Arithmetic::op, out, in, mask, false);                                     \
  }                                                                                                   \
  inline void vcg##suffix(Lanes950 out, Lanes950 in, Mask950 mask, inactive_lanes_t = MODE_ZEROING) { \
    simd::reduce(emulator::Arithmetic::op, out, in, mask, true);                                      \
  }
EMULATOR_SIMD_REDUCTION(add, ADD)
EMULATOR_SIMD_REDUCTION(max, MAX)
EMULATOR_SIMD_REDUCTION(min, MIN)

#define EMULATOR_SIMD_COMPARISON(suffix, op)                                                 \
  inline void vcmp_##suffix(vector_bool& out, Lanes950 left, Lanes950 right, Mask950 mask) { \
    simd::compare(emulator::Comparison::op, out, left, right, mask);                         \
  }                                                                                          \
  inline void vcmps_##suffix(vector_bool& out, Lanes950 left, double right, Mask950 mask) {  \
    simd::compare(emulator::Comparison::op, out, left, right, mask);                         \
  }
EMULATOR_SIMD_COMPARISON(eq, EQ)
EMULATOR_SIMD_COMPARISON(ne, NE)
EMULATOR_SIMD_COMPARISON(lt, LT)
EMULATOR_SIMD_COMPARISON(le, LE)
EMULATOR_SIMD_COMPARISON(gt, GT)
EMULATOR_SIMD_COMPARISON(ge, GE)

inline void vmula(Lanes950 sum, Lanes950 left, Lanes950 right, Mask950 mask, inactive_lanes_t = MODE_ZEROING) {
  simd::multiply_add(sum, left, right, sum, mask);
}
inline void vmadd(Lanes950 product, Lanes950 factor, Lanes950 term, Mask950 mask, inactive_lanes_t = MODE_ZEROING) {
  simd::multiply_add(product, product, factor, term, mask);
}
inline void vnot(Lanes950 out, Lanes950 in, Mask950 mask, inactive_lanes_t = MODE_ZEROING) {
  simd::compute(simd::Logic::NOT, out, in, in, mask);
}
#define EMULATOR_SIMD_SHIFT(name, is_left)                                                                     \
  inline void name(Lanes950 out, Lanes950 in, Lanes950 bits, Mask950 mask, inactive_lanes_t = MODE_ZEROING) {  \
    simd::shift(out, in, bits, is_left, mask);                                                                 \
  }                                                                                                            \
  inline void name##s(Lanes950 out, Lanes950 in, double bits, Mask950 mask, inactive_lanes_t = MODE_ZEROING) { \
    simd::shift(out, in, bits, is_left, mask);                                                                 \
  }
EMULATOR_SIMD_SHIFT(vshl, true)
EMULATOR_SIMD_SHIFT(vshr, false)

template <class... Options>
void vcvt(Lanes950 out, Lanes950 in, Mask950 mask, Options... options) {
  simd::Conversion conversion;
  (simd::configure(conversion, options), ...);
  simd::convert(out, in, mask, conversion);
}
inline void vtrc(Lanes950 out, Lanes950 in, emulator::Rounding rounding, Mask950 mask) {
  simd::convert(out, in, mask, {rounding});
}

// Filling and moving lanes.
inline void vdup(Lanes950 out, double value, Mask950 mask, inactive_lanes_t lanes) {
  simd::compute(emulator::Arithmetic::FILL, out, value, {}, mask, lanes);
}
inline void vdup(Lanes950 out, Lanes950 in, Mask950 mask, position_t, inactive_lanes_t) {
  simd::spread_first(out, in, mask);
}
inline void vbr(Lanes950 out, double value) { vdup(out, value, pset_b8(PAT_ALL), MODE_ZEROING); }
inline void vci(Lanes950 out, double first, step_t step = INC_ORDER) { simd::count_from(out, first, step); }
inline void vsel(Lanes950 out, Lanes950 if_set, Lanes950 if_clear, Mask950 mask) {
  simd::select(out, if_set, if_clear, mask);
}
inline void vmov(Lanes950 out, Lanes950 in, Mask950 mask, inactive_lanes_t lanes) {
  if (lanes != MODE_MERGING) emulator::not_emulated("a move that clears its other lanes");
  simd::select(out, in, out, mask);
}
inline void vselr(Lanes950 out, Lanes950 table, Lanes950 indices) { simd::permute(out, table, indices); }
inline void vintlv(Lanes950 low, Lanes950 high, Lanes950 left, Lanes950 right) {
  simd::interleave(low, high, left, right, false);
}
inline void vdintlv(Lanes950 low, Lanes950 high, Lanes950 left, Lanes950 right) {
  simd::interleave(low, high, left, right, true);
}
inline void vgather2(Lanes950 out, const void* table, Lanes950 indices, Mask950 mask) {
  simd::gather(out, table, indices, mask);
}
inline void vscatter(Lanes950 in, const void* table, Lanes950 indices, Mask950 mask) {
  simd::scatter(in, table, indices, mask);
}

// Copies. Strides go from start to start, in bytes.
inline void copy_gm_to_ubuf_align_v2(const void* out, const void* in, Int, Int count, Int bytes, Int left_pad,
                                     Int right_pad, bool pads, Int, Int in_stride, Int out_stride) {
  using namespace emulator;
  bool is_packed = out_stride == bytes;
  if (left_pad || right_pad || pads) not_emulated("a load with padding");
  if (count > 1 && out_stride % BLOCK && !is_packed) not_emulated("a load with an unaligned stride");
  copy("a load", Pipe::MTE2, out, in,
       {count, bytes, out_stride, in_stride, is_packed ? 0 : whole_blocks(bytes) - bytes}, registers.outtoub);
}
inline void copy_ubuf_to_gm_align_v2(const void* out, const void* in, Int, Int count, Int bytes, Int, Int out_stride,
                                     Int in_stride) {
  if (emulator::registers.adds_atomically) emulator::not_emulated("a store with an atomic add");
  emulator::copy("a store", emulator::Pipe::MTE3, out, in, {count, bytes, out_stride, in_stride},
                 emulator::registers.ubtoout);
}
inline void copy_gm_to_cbuf_align_v2(const void* out, const void* in, Int, Int count, Int bytes, Int left_pad,
                                     Int right_pad, bool, Int, Int in_stride, Int out_stride) {
  if (left_pad || right_pad) emulator::not_emulated("a load into L1 with padding");
  emulator::copy("a load into L1", emulator::Pipe::MTE2, out, in, {count, bytes, out_stride, in_stride},
                 emulator::registers.outtol1);
}
inline void copy_ubuf_to_ubuf(const void* out, const void* in, Int count, Int length, Int in_gap, Int out_gap) {
  emulator::barrier(emulator::Pipe::V);
  copy_ubuf_to_ubuf(out, in, 0, count, length, in_gap, out_gap);
}

#define EMULATOR_COPY_LOOPS(path)                                                                          \
  inline void set_loop_size_##path(uint64_t sizes) { emulator::registers.path.sizes = sizes; }             \
  inline void set_loop1_stride_##path(uint64_t strides) { emulator::registers.path.strides[0] = strides; } \
  inline void set_loop2_stride_##path(uint64_t strides) { emulator::registers.path.strides[1] = strides; }
EMULATOR_COPY_LOOPS(outtoub)
EMULATOR_COPY_LOOPS(ubtoout)
EMULATOR_COPY_LOOPS(outtol1)

// The cube.
inline void set_loop3_para(uint64_t value) { set_nd_para(value); }
inline void set_mte2_nz_para(uint64_t value) { emulator::registers.strip_layout = value; }

namespace emulator {
// `strip_layout` has 16 bits each for the count of matrices, and for the blocks between rows, strips and matrices.
inline Matrices laid_out(Int rows, Int row_length, Int in_matrix_stride, Int in_row_stride) {
  auto field = [](int number) -> Int { return registers.strip_layout >> 16 * number & 0xffff; };
  return {field(0),        rows, row_length, in_matrix_stride, in_row_stride, field(3) * BLOCK, field(1) * BLOCK,
          field(2) * BLOCK};
}
}  // namespace emulator

template <class Element>
void copy_gm_to_cbuf_multi_nd2nz(Element* out, Element* in, Int, Int in_row, Int, Int rows, Int columns, Int in_matrix,
                                 bool) {
  emulator::load_as_strips(out, in, sizeof(Element),
                           emulator::laid_out(rows, columns * sizeof(Element), in_matrix, in_row));
}

#define EMULATOR_STRIP_LOAD(buffer)                                                                                \
  template <class Element>                                                                                         \
  void load_cbuf_to_##buffer(Element* out, Element* in, Int first_row, Int first_strip, Int rows, Int strips,      \
                             Int in_stride, Int out_stride, bool transposes) {                                     \
    emulator::load_strips(out, in, sizeof(Element), {first_row, first_strip, rows, strips, in_stride, out_stride}, \
                          transposes);                                                                             \
  }
EMULATOR_STRIP_LOAD(ca)
EMULATOR_STRIP_LOAD(cb)

// MX scales.
template <class Element>
void copy_gm_to_cbuf_multi_dn2nz(Element* out, Element* in, Int, Int in_column, Int, Int rows, Int columns,
                                 Int in_matrix, bool) {
  emulator::load_columns_as_strips(out, in, sizeof(Element),
                                   emulator::laid_out(rows, columns * sizeof(Element), in_matrix, in_column));
}

// `out` is an offset into the buffer of scales, on top of whichever base the address was made from.
#define EMULATOR_SCALE_LOAD(buffer, base)                                                                       \
  inline void load_cbuf_to_##buffer##_mx(uint64_t out, const void* in, Int first_row, Int first_pair, Int rows, \
                                         Int pairs, Int in_stride, Int out_stride) {                            \
    emulator::load_scales(reinterpret_cast<void*>(emulator::base + out % (emulator::BUFFER_SPACING / 16)), in,  \
                          {first_row, first_pair, rows, pairs, in_stride, out_stride});                         \
  }
EMULATOR_SCALE_LOAD(ca, L0A_SCALES_BASE)
EMULATOR_SCALE_LOAD(cb, L0B_SCALES_BASE)

inline void mad_mx(const void* out, const float8_e4m3_t* left, const float8_e4m3_t* right, Int m, Int k, Int n, Int,
                   bool is_matrix, bool has_bias, bool starts_sum) {
  if (has_bias || (m == 1 && !is_matrix)) emulator::not_emulated("mad_mx with a bias or on a plain vector");
  emulator::multiply_scaled(out, left, right, m, k, n, starts_sum);
}
