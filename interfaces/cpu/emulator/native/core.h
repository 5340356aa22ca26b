// One AI core of an Ascend 910 or 950, as generated code sees it: its registers and its instructions.
// The 950's vector unit is another design, and is in simd.h.
//
// An instruction takes effect at once, in program order. Whether the chip's pipes would keep that order is checked
// beside it. The meaning of each is our reading of the Ascend C documentation, and of how the pto headers call it.
#pragma once
#include <cstdint>

#include "floats.h"

namespace emulator {

using Int = int64_t;

constexpr Int BLOCK = 32;  // the bytes in which on-chip memory is addressed and moved

// Where the buffers are mapped: far apart, and low because the pto headers keep addresses in 32 bits.
constexpr uint64_t BUFFER_SPACING = 1 << 24;
constexpr uint64_t UB_BASE = 0x70000000, L1_BASE = UB_BASE + BUFFER_SPACING, L0A_BASE = L1_BASE + BUFFER_SPACING,
                   L0B_BASE = L0A_BASE + BUFFER_SPACING, L0C_BASE = L0B_BASE + BUFFER_SPACING;
// A 950 keeps MX scales beside L0A and L0B. Those of an operand are at a sixteenth of its offset.
constexpr uint64_t L0A_SCALES_BASE = L0C_BASE + BUFFER_SPACING, L0B_SCALES_BASE = L0A_SCALES_BASE + BUFFER_SPACING;

enum class Pipe { S, V, M, MTE1, MTE2, MTE3, ALL, FIX };  // in the order of the chip's pipe_t
enum class Type { F32, F16, BF16, E4M3, S32, U32, S16, U16, S8, U8 };

extern bool is_950;

// On a 950, a copy repeats in two outer loops. Each path has its own.
struct CopyLoops {
  uint64_t sizes = 1 << 21 | 1;  // 21 bits for the inner one, and then the outer one
  uint64_t strides[2] = {};      // of the inner and the outer one: 40 bits for global memory, and then the buffer's
};

struct Registers {
  uint64_t mask[2] = {~0ULL, ~0ULL};  // a bit for each element of a repeat or, if mask_counts, a number of elements
  bool mask_counts = false;
  uint64_t control = 0;
  uint64_t selection = 0;  // the address of the bits that vsel chooses by
  uint64_t feature_map[2] = {};
  uint64_t block_addresses[8][8] = {};
  double dequantisation_scale = 1;
  bool adds_atomically = false;
  Type atomic_type = Type::F32;
  uint64_t strip_layout = 0;  // on a 950, where a matmul's load puts its rows
  CopyLoops outtoub, ubtoout, outtol1;
};
extern Registers registers;

// Findings (report.cpp).
extern int line;  // of the generated C++
void failed_assert(const char* file, const char* condition);
[[noreturn]] void not_emulated(const char* what);

// The order between pipes (pipes.cpp).
void set_flag(Pipe from, Pipe to, int id);
void wait_flag(Pipe from, Pipe to, int id);
void barrier(Pipe pipe);

// A vector instruction handles 8 blocks in each repeat. Both strides are in blocks.
struct Operand {
  const void* address = nullptr;
  Type type = Type::F32;
  Int block_stride = 1, repeat_stride = 8;
};

// Vector arithmetic (vector.cpp). Where `right` has no address, `scalar` takes its place.
enum class Arithmetic { ADD, SUBTRACT, MULTIPLY, DIVIDE, MAX, MIN, ABS, EXP, LOG, SQRT, FILL };
enum class Comparison { EQ, NE, LT, LE, GT, GE };
enum class Rounding { EVEN, AWAY, FLOOR, CEILING, TRUNCATE, ODD };
void compute(const char* name, Arithmetic op, Operand out, Operand left, Operand right, double scalar, Int repeats);
void compare(const char* name, Comparison op, const void* bits, Operand left, Operand right, double scalar,
             Int repeats);
void convert(const char* name, Rounding rounding, double scale, Operand out, Operand in, Int repeats);
void reduce(const char* name, Arithmetic op, bool each_block, Operand out, Operand in, Int repeats);
void select(Operand out, Operand if_set, Operand if_clear, Int repeats);
void set_selection(const void* address_of_address);
void copy_elements(Operand out, Operand in, Int repeats);

// Vector instructions that move elements (rearrange.cpp).
void broadcast_to_blocks(Operand out, const void* in, Int repeats);
void gather(Operand out, const void* byte_offsets, uint32_t base, Int repeats);
void keep_pattern(const void* out, Operand in, int pattern, Int repeats);
void sort_runs(const void* out, const void* scores, const void* indices, Int repeats);
void merge_runs(const void* out, const void* const* lists, uint64_t lengths, uint64_t config);
void transpose_blocks(int out_register, int in_register, Int repeats, Int out_stride, Int in_stride);

// Copies (copy.cpp). Lengths and strides are in bytes.
struct Bursts {
  Int count, length, out_stride, in_stride;
  Int padding = 0;  // undefined bytes that follow each burst
};
struct Matrices {
  Int count, rows, row_length;
  Int in_matrix_stride, in_row_stride;
  Int out_matrix_stride, out_row_stride, out_strip_stride;
};
void copy(const char* name, Pipe pipe, const void* out, const void* in, Bursts bursts);
void copy(const char* name, Pipe pipe, const void* out, const void* in, Bursts bursts, const CopyLoops& loops);
void load_as_strips(const void* out, const void* in, Int element_size, Matrices matrices);
void load_columns_as_strips(const void* out, const void* in, Int element_size, Matrices matrices);
void fill_l1(const void* out, uint64_t config, uint32_t pattern);
void store_product(const void* out, const void* in, uint64_t shape, uint64_t config);

// The cube (cube.cpp).
struct Window {
  Int rows, columns, first_row, first_column, channels;
  bool uses_second_map;
};
enum class Layout { LEFT, LEFT_TRANSPOSED, RIGHT };
void load_window(Layout layout, const void* out, const void* in, Int element_size, Window window);
void load_fractals(const void* out, const void* in, Int first, Int count, Int in_stride, Int out_gap);
void load_transposed_squares(const void* out, const void* in, Int first, Int count, Int in_stride, Int out_gap,
                             Int half_gap);
// The 950's load into L0A and L0B. Both sides hold strips one block wide, and all of these count fractals.
struct Fractals {
  Int first_row, first_strip, rows, strips, in_stride, out_stride;
};
void load_strips(const void* out, const void* in, Int element_size, Fractals fractals, bool transposes);
// The same for MX scales, in blocks that hold two for each of 16 rows. `rows` counts those along m or n.
void load_scales(const void* out, const void* in, Fractals blocks);
void multiply_scaled(const void* out, const void* left, const void* right, Int m, Int k, Int n, bool starts_sum);
void multiply(Type type, const void* out, const void* left, const void* right, Int m, Int k, Int n, bool pads_k,
              bool starts_sum);

// What a leaf gets from the scheduler. core.py mirrors this.
struct Call {
  uint64_t* attributes;
  uint64_t* expressions;
  uint32_t* locations;  // for each raw tensor: 0 and its offset in the workspace, or 1 and its place in `addresses`
  uint64_t* addresses;
  uint64_t workspace, stack;
};

}  // namespace emulator
