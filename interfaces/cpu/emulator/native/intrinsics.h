// The intrinsics that the chip's compiler provides. Each decodes its arguments for core.h.
#pragma once
#include <cstring>
#include <type_traits>

#include "core.h"
#include "language.h"

namespace emulator {

template <class Element>
constexpr Type type_of = std::is_same_v<Element, float>  ? Type::F32
                         : std::is_same_v<Element, E4m3> ? Type::E4M3
                         : std::is_same_v<Element, Fp16> ? Type::F16
                         : std::is_same_v<Element, Bf16> ? Type::BF16
                         : sizeof(Element) == 4          ? (std::is_signed_v<Element> ? Type::S32 : Type::U32)
                         : sizeof(Element) == 2          ? (std::is_signed_v<Element> ? Type::S16 : Type::U16)
                                                         : (std::is_signed_v<Element> ? Type::S8 : Type::U8);

// An address that remembers the type it pointed to. It spares each intrinsic a template, and so the compiler's time.
struct Pointer {
  const void* address;
  Type type;

  template <class Element>
  Pointer(const Element* elements) : address(elements), type(type_of<Element>) {}
  Operand strided(Int block_stride, Int repeat_stride) const { return {address, type, block_stride, repeat_stride}; }
};

}  // namespace emulator

using emulator::Int;

// A failed PTO_ASSERT prints, then traps. Here it is recorded, and the task goes on.
namespace cce {
template <class... Rest>
void printf(const char*, const char*, const char* condition, const char* file, int, Rest...) {
  emulator::failed_assert(file, condition);
}
template <class... Arguments>
void printf(Arguments...) {}
}  // namespace cce
inline void trap() {}

// The weakest overload of an intrinsic, taken when none in this file fits. headers.py declares one for each.
#define EMULATOR_FALLBACK(name)    \
  template <class = void>          \
  uint64_t name(...) {             \
    emulator::not_emulated(#name); \
  }

// Vector instructions: the operands, the repeats, each operand's block stride, then each operand's repeat stride.
#define EMULATOR_ONE_INPUT(name, call)                                                                     \
  inline void name(emulator::Pointer to, emulator::Pointer from, Int repeats, Int out_block, Int in_block, \
                   Int out_repeat, Int in_repeat) {                                                        \
    using namespace emulator;                                                                              \
    Operand out = to.strided(out_block, out_repeat), in = from.strided(in_block, in_repeat);               \
    call;                                                                                                  \
  }
#define EMULATOR_TWO_INPUTS(name, call)                                                                  \
  inline void name(emulator::Pointer to, emulator::Pointer first, emulator::Pointer second, Int repeats, \
                   Int out_block, Int left_block, Int right_block, Int out_repeat, Int left_repeat,      \
                   Int right_repeat) {                                                                   \
    using namespace emulator;                                                                            \
    Operand out = to.strided(out_block, out_repeat), left = first.strided(left_block, left_repeat);      \
    Operand right = second.strided(right_block, right_repeat);                                           \
    double scalar = 0;                                                                                   \
    call;                                                                                                \
  }
#define EMULATOR_WITH_SCALAR(name, call)                                                                       \
  template <class Element, class Number>                                                                       \
  void name(emulator::Pointer to, Element* from, Number number, Int repeats, Int out_block, Int in_block,      \
            Int out_repeat, Int in_repeat) {                                                                   \
    using namespace emulator;                                                                                  \
    Operand out = to.strided(out_block, out_repeat), left = Pointer(from).strided(in_block, in_repeat), right; \
    double scalar = static_cast<Element>(number);                                                              \
    call;                                                                                                      \
  }

#define EMULATOR_FUNCTION(name, op) EMULATOR_ONE_INPUT(name, compute(#name, Arithmetic::op, out, in, {}, 0, repeats))
EMULATOR_FUNCTION(vabs, ABS)
EMULATOR_FUNCTION(vexp, EXP)
EMULATOR_FUNCTION(vln, LOG)
EMULATOR_FUNCTION(vsqrt, SQRT)
EMULATOR_ONE_INPUT(vcopy, copy_elements(out, in, repeats))
EMULATOR_ONE_INPUT(vconv_deq, convert("vconv_deq", Rounding::EVEN, registers.dequantisation_scale, out, in, repeats))
// headers.py declares the other conversions, whose names it finds in the pto headers.
#define EMULATOR_CONVERSION(name, rounding) \
  EMULATOR_ONE_INPUT(name, convert(#name, Rounding::rounding, 1, out, in, repeats))

#define EMULATOR_ARITHMETIC(name, op)                                                          \
  EMULATOR_TWO_INPUTS(name, compute(#name, Arithmetic::op, out, left, right, scalar, repeats)) \
  EMULATOR_WITH_SCALAR(name##s, compute(#name "s", Arithmetic::op, out, left, right, scalar, repeats))
EMULATOR_ARITHMETIC(vadd, ADD)
EMULATOR_ARITHMETIC(vmul, MULTIPLY)
EMULATOR_ARITHMETIC(vmax, MAX)
EMULATOR_ARITHMETIC(vmin, MIN)
EMULATOR_TWO_INPUTS(vsub, compute("vsub", Arithmetic::SUBTRACT, out, left, right, scalar, repeats))
EMULATOR_TWO_INPUTS(vdiv, compute("vdiv", Arithmetic::DIVIDE, out, left, right, scalar, repeats))

#define EMULATOR_COMPARISON(suffix, op)                                                                            \
  EMULATOR_TWO_INPUTS(vcmpv_##suffix, compare("vcmpv", Comparison::op, out.address, left, right, scalar, repeats)) \
  EMULATOR_WITH_SCALAR(vcmpvs_##suffix, compare("vcmpvs", Comparison::op, out.address, left, right, scalar, repeats))
EMULATOR_COMPARISON(eq, EQ)
EMULATOR_COMPARISON(ne, NE)
EMULATOR_COMPARISON(lt, LT)
EMULATOR_COMPARISON(le, LE)
EMULATOR_COMPARISON(gt, GT)
EMULATOR_COMPARISON(ge, GE)

// Of each repeat, and of each block.
#define EMULATOR_REDUCTION(suffix, op)                                                                                 \
  inline void vc##suffix(emulator::Pointer out, emulator::Pointer in, Int repeats, Int out_repeat, Int in_block,       \
                         Int in_repeat, Int order) {                                                                   \
    using namespace emulator;                                                                                          \
    if (Arithmetic::op != Arithmetic::ADD && order != ONLY_VALUE) not_emulated("vc" #suffix " with indices");          \
    reduce("vc" #suffix, Arithmetic::op, false, out.strided(0, out_repeat), in.strided(in_block, in_repeat), repeats); \
  }                                                                                                                    \
  inline void vcg##suffix(emulator::Pointer out, emulator::Pointer in, Int repeats, Int out_repeat, Int in_block,      \
                          Int in_repeat) {                                                                             \
    using namespace emulator;                                                                                          \
    reduce("vcg" #suffix, Arithmetic::op, true, out.strided(0, out_repeat), in.strided(in_block, in_repeat), repeats); \
  }
EMULATOR_REDUCTION(add, ADD)
EMULATOR_REDUCTION(max, MAX)
EMULATOR_REDUCTION(min, MIN)

template <class Element, class Number>
void vector_dup(Element* out, Number number, Int repeats, Int block_stride, Int, Int repeat_stride, Int) {
  emulator::compute("vector_dup", emulator::Arithmetic::FILL,
                    emulator::Pointer(out).strided(block_stride, repeat_stride), {}, {}, static_cast<Element>(number),
                    repeats);
}
template <class Mode>
void vsel(emulator::Pointer out, emulator::Pointer if_set, emulator::Pointer if_clear, Int repeats, Int out_block,
          Int set_block, Int clear_block, Int out_repeat, Int set_repeat, Int clear_repeat, Mode mode) {
  constexpr int BITS_IN_MEMORY = 2;
  if (static_cast<int>(mode) != BITS_IN_MEMORY) emulator::not_emulated("vsel in this mode");
  emulator::select(out.strided(out_block, out_repeat), if_set.strided(set_block, set_repeat),
                   if_clear.strided(clear_block, clear_repeat), repeats);
}
inline void vbrcb(emulator::Pointer out, const void* in, Int block_stride, Int repeat_stride, Int repeats) {
  emulator::broadcast_to_blocks(out.strided(block_stride, repeat_stride), in, repeats);
}
inline void vgather(emulator::Pointer out, const void* offsets, uint32_t base, Int repeat_stride, Int repeats) {
  emulator::gather(out.strided(1, repeat_stride), offsets, base, repeats);
}
template <class Pattern>
void vreducev2(const void* out, emulator::Pointer in, const void*, Int repeats, Int block_stride, Pattern pattern,
               Int repeat_stride, Int) {
  emulator::keep_pattern(out, in.strided(block_stride, repeat_stride), static_cast<int>(pattern), repeats);
}
inline void vbitsort(float* out, const float* scores, const void* indices, Int repeats) {
  emulator::sort_runs(out, scores, indices, repeats);
}
inline void vmrgsort4(float* out, float** lists, uint64_t lengths, uint64_t config) {
  emulator::merge_runs(out, reinterpret_cast<void**>(lists), lengths, config);
}
inline void scatter_vnchwconv_b32(ub_addr8_t out, ub_addr8_t in, Int repeats, Int out_stride, Int in_stride) {
  emulator::transpose_blocks(out, in, repeats, out_stride, in_stride);
}

// Copies. A gap lies between two bursts. Gaps and lengths count blocks, except where they are named as bytes.
namespace emulator {
inline Bursts in_blocks(Int count, Int length, Int in_gap, Int out_gap) {
  return {count, length * BLOCK, (length + out_gap) * BLOCK, (length + in_gap) * BLOCK};
}
inline Int whole_blocks(Int bytes) { return (bytes + BLOCK - 1) / BLOCK * BLOCK; }
}  // namespace emulator

inline void copy_ubuf_to_ubuf(const void* out, const void* in, Int, Int count, Int length, Int in_gap, Int out_gap) {
  emulator::copy("copy_ubuf_to_ubuf", emulator::Pipe::V, out, in, emulator::in_blocks(count, length, in_gap, out_gap));
}
inline void copy_gm_to_cbuf(const void* out, const void* in, Int, Int count, Int length, Int in_gap, Int out_gap,
                            pad_t) {
  emulator::copy("a load into L1", emulator::Pipe::MTE2, out, in, emulator::in_blocks(count, length, in_gap, out_gap));
}

#define EMULATOR_UB_COPIES(bits)                                                                                       \
  inline void copy_gm_to_ubuf_align_b##bits(const void* out, const void* in, Int, Int count, Int bytes, Int left_pad,  \
                                            Int right_pad, uint32_t in_gap_bytes, Int out_gap) {                       \
    using namespace emulator;                                                                                          \
    if (left_pad) not_emulated("a load with padding on its left");                                                     \
    Int padded = whole_blocks(bytes + right_pad * bits / 8);                                                           \
    copy("a load", Pipe::MTE2, out, in,                                                                                \
         {count, bytes, padded + out_gap * BLOCK, bytes + in_gap_bytes, padded - bytes});                              \
  }                                                                                                                    \
  inline void copy_ubuf_to_gm_align_b##bits(const void* out, const void* in, Int, Int count, Int bytes, Int, Int,      \
                                            Int in_gap, uint32_t out_gap_bytes) {                                      \
    using namespace emulator;                                                                                          \
    if (registers.adds_atomically) not_emulated("a store with an atomic add");                                         \
    copy("a store", Pipe::MTE3, out, in, {count, bytes, bytes + out_gap_bytes, whole_blocks(bytes) + in_gap * BLOCK}); \
  }
EMULATOR_UB_COPIES(8)
EMULATOR_UB_COPIES(16)
EMULATOR_UB_COPIES(32)

// The strides of rows and strips in L1 count blocks, and all else counts elements.
#define EMULATOR_MATRIX_LOAD(suffix, size)                                                                             \
  inline void copy_gm_to_cbuf_multi_nd2nz_##suffix(const void* out, const void* in, Int, Int count, Int rows,          \
                                                   Int columns, Int in_matrix, Int in_row, Int out_strip, Int out_row, \
                                                   Int out_matrix) {                                                   \
    using namespace emulator;                                                                                          \
    load_as_strips(out, in, size,                                                                                      \
                   {count, rows, columns * size, in_matrix * size, in_row * size, out_matrix * size, out_row * BLOCK,  \
                    out_strip * BLOCK});                                                                               \
  }
EMULATOR_MATRIX_LOAD(b8, 1)
EMULATOR_MATRIX_LOAD(b16, 2)
EMULATOR_MATRIX_LOAD(b32s, 4)

template <class Element, class Number>
void create_cbuf_matrix(Element* out, Int config, Number value) {
  if (value != 0) emulator::not_emulated("create_cbuf_matrix with a value other than 0");
  emulator::fill_l1(out, config, 0);
}

// The cube. The unnamed parameters of img2colv2 describe a convolution's filter.
#define EMULATOR_CUBE_LOADS(buffer, layout)                                                                            \
  template <class Element>                                                                                             \
  void img2colv2_cbuf_to_##buffer(Element* out, Element* in, Int columns, Int rows, Int first_column, Int first_row,   \
                                  Int, Int, Int, Int, Int, Int, bool, bool, bool transposes, bool uses_second_map,     \
                                  Int channels) {                                                                      \
    using namespace emulator;                                                                                          \
    load_window(layout, out, in, sizeof(Element),                                                                      \
                {rows, columns, first_row, first_column, channels, uses_second_map});                                  \
  }                                                                                                                    \
  inline void load_cbuf_to_##buffer##_transpose(int8_t* out, int8_t* in, Int first, Int count, Int in_stride,          \
                                                Int out_gap, bool, Int half_gap) {                                     \
    emulator::load_transposed_squares(out, in, first, count, in_stride, out_gap, half_gap);                            \
  }                                                                                                                    \
  inline void load_cbuf_to_##buffer(const void* out, const void* in, Int first, Int count, Int in_stride, Int out_gap, \
                                    Int, bool transposes, Int) {                                                       \
    if (transposes) emulator::not_emulated("load_cbuf_to_" #buffer " with a transpose");                               \
    emulator::load_fractals(out, in, first, count, in_stride, out_gap);                                                \
  }
EMULATOR_CUBE_LOADS(ca, transposes ? Layout::LEFT_TRANSPOSED : Layout::LEFT)
EMULATOR_CUBE_LOADS(cb, Layout::RIGHT)

inline void mad(const void* out, emulator::Pointer left, const void* right, Int m, Int k, Int n, Int, bool mode,
                bool has_bias, bool starts_sum) {
  // A 910 pads k if `mode` is set. A 950 takes a single row as a plain vector unless it is.
  if (has_bias) emulator::not_emulated("mad with a bias");
  if (emulator::is_950 && m == 1 && !mode) emulator::not_emulated("mad on a plain vector");
  emulator::multiply(left.type, out, left.address, right, m, k, n, mode && !emulator::is_950, starts_sum);
}
inline void copy_matrix_cc_to_gm(const void* out, const void* in, uint64_t shape, uint64_t config) {
  emulator::store_product(out, in, shape, config);
}

// Registers.
inline void set_va_reg_sb(ub_addr8_t index, uint64_t* addresses) {
  std::memcpy(emulator::registers.block_addresses[index], addresses, 8 * sizeof *addresses);
}
inline void set_fmatrix(uint64_t value) { emulator::registers.feature_map[0] = value; }
inline void set_fmatrix_b(uint64_t value) { emulator::registers.feature_map[1] = value; }
inline void set_nd_para(uint64_t value) {
  if ((value & 0xffff) != 1) emulator::not_emulated("set_nd_para with several matrices");
}
inline void set_cmpmask(const void* address) { emulator::set_selection(address); }
inline void set_deqscale(half scale) { emulator::registers.dequantisation_scale = scale; }
inline void set_ctrl(uint64_t value) { emulator::registers.control = value; }
inline uint64_t get_ctrl() { return emulator::registers.control; }
inline void set_mask_count() { emulator::registers.mask_counts = true; }
inline void set_mask_norm() { emulator::registers.mask_counts = false; }
inline void set_vector_mask(uint64_t high, uint64_t low) {
  emulator::registers.mask[0] = low;
  emulator::registers.mask[1] = high;
}
inline void set_atomic_s32() { emulator::registers.atomic_type = emulator::Type::S32; }
inline void set_atomic_f32() { emulator::registers.atomic_type = emulator::Type::F32; }
inline void set_atomic_add() { emulator::registers.adds_atomically = true; }
inline void set_atomic_none() { emulator::registers.adds_atomically = false; }

// Scalar instructions and synchronisation.
inline uint64_t get_imm(uint64_t offset) { return emulator::UB_BASE + offset; }
inline uint64_t sbitset0(uint64_t value, int bit) { return value & ~(1ULL << bit); }
inline uint64_t sbitset1(uint64_t value, int bit) { return value | 1ULL << bit; }
inline uint64_t get_subblockdim() { return 1; }
inline uint64_t get_block_num() { return 1; }
inline void set_flag(int from, int to, int id) { emulator::set_flag(emulator::Pipe(from), emulator::Pipe(to), id); }
inline void wait_flag(int from, int to, int id) { emulator::wait_flag(emulator::Pipe(from), emulator::Pipe(to), id); }
inline void pipe_barrier(int pipe) { emulator::barrier(emulator::Pipe(pipe)); }
template <class... Arguments>
void dcci(Arguments...) {}  // there is no cache to flush
