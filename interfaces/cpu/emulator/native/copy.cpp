// Copies between global memory and the buffers, and within UB. The chip allows an empty one, which is counted.
#include <cstring>

#include "elements.h"
#include "memory.h"
#include "pipes.h"
#include "report.h"

namespace emulator {
namespace {

bool count_if_empty(bool is_empty) {
  statistics.empty_copies += is_empty;
  return is_empty;
}

template <class Element>
void add_to(char* sums, const char* terms, Int length) {
  for (Int index = 0; index < length / Int(sizeof(Element)); index++)
    reinterpret_cast<Element*>(sums)[index] += reinterpret_cast<const Element*>(terms)[index];
}

}  // namespace

void copy(const char* name, Pipe pipe, const void* out, const void* in, Bursts bursts) {
  issue(pipe, name);
  require_at_most("burst count", bursts.count, 4095);
  require_at_most("burst length", bursts.length, (1 << 21) - 1);
  // Only global memory may be unaligned.
  if (pipe != Pipe::MTE3) require_aligned(out);
  if (pipe != Pipe::MTE2) require_aligned(in);
  if (count_if_empty(!bursts.count || !bursts.length)) return;
  Source source({in, bursts.length, bursts.count, bursts.in_stride});
  announce(Access::WRITE, {out, bursts.length + bursts.padding, bursts.count, bursts.out_stride});
  for (Int burst = 0; burst < bursts.count; burst++) {
    char* to = bytes_at(out, burst * bursts.out_stride);
    source.copy(to, bytes_at(in, burst * bursts.in_stride), bursts.length);
    if (bursts.padding) std::memset(to + bursts.length, POISON, bursts.padding);
  }
}

void copy(const char* name, Pipe pipe, const void* out, const void* in, Bursts bursts, const CopyLoops& loops) {
  constexpr uint64_t INNER = (1 << 21) - 1, GLOBAL = (1ULL << 40) - 1;
  for (uint64_t outer = 0; outer < loops.sizes >> 21; outer++)
    for (uint64_t inner = 0; inner < (loops.sizes & INNER); inner++) {
      Int global = inner * (loops.strides[0] & GLOBAL) + outer * (loops.strides[1] & GLOBAL);
      Int buffer = inner * (loops.strides[0] >> 40) + outer * (loops.strides[1] >> 40);
      bool stores = pipe == Pipe::MTE3;
      copy(name, pipe, bytes_at(out, stores ? global : buffer), bytes_at(in, stores ? buffer : global), bursts);
    }
}

// Loads row-major matrices into L1 as strips one block wide. The last strip is filled up with zeros.
void load_as_strips(const void* out, const void* in, Int element_size, Matrices matrices) {
  issue(Pipe::MTE2, "a matmul's load");
  require_aligned(out);
  require_at_most("row count", matrices.rows, 16384);
  require_at_most("column count", matrices.row_length / element_size, 65535);
  require_at_most("row stride", matrices.in_row_stride / element_size, 65535);
  require_at_most("strip stride", matrices.out_strip_stride / BLOCK, 16384);
  if (count_if_empty(!matrices.count || !matrices.rows || !matrices.row_length)) return;
  Int strips = ceil_div(matrices.row_length, BLOCK),
      strip_length = (matrices.rows - 1) * matrices.out_row_stride + BLOCK;
  for (Int matrix = 0; matrix < matrices.count; matrix++) {
    char* first_in = bytes_at(in, matrix * matrices.in_matrix_stride);
    char* first_out = bytes_at(out, matrix * matrices.out_matrix_stride);
    Source source({first_in, matrices.row_length, matrices.rows, matrices.in_row_stride}, /*may_overrun=*/true);
    announce(Access::WRITE, {first_out, strip_length, strips, matrices.out_strip_stride});
    for (Int row = 0; row < matrices.rows; row++) {
      char *from = first_in + row * matrices.in_row_stride, *to = first_out + row * matrices.out_row_stride;
      for (Int left = matrices.row_length; left > 0; left -= BLOCK, from += BLOCK, to += matrices.out_strip_stride) {
        if (left >= BLOCK && source.holds(from, BLOCK)) {
          std::memcpy(to, from, BLOCK);
        } else {
          std::memset(to, 0, BLOCK);
          source.copy(to, from, std::min(left, BLOCK));
        }
      }
    }
  }
}

// The same for a matrix that is stored column by column, with `in_row_stride` between those.
void load_columns_as_strips(const void* out, const void* in, Int element_size, Matrices matrices) {
  issue(Pipe::MTE2, "a matmul's load");
  require_aligned(out);
  if (matrices.count > 1) form_not_emulated("of several column-major matrices");
  if (count_if_empty(!matrices.rows || !matrices.row_length)) return;
  Int strips = ceil_div(matrices.row_length, BLOCK), columns = matrices.row_length / element_size;
  Source source({in, matrices.rows * element_size, columns, matrices.in_row_stride}, /*may_overrun=*/true);
  announce(Access::WRITE,
           {out, (matrices.rows - 1) * matrices.out_row_stride + BLOCK, strips, matrices.out_strip_stride});
  for (Int row = 0; row < matrices.rows; row++)
    for (Int byte = 0; byte < strips * BLOCK; byte += element_size) {
      char* to = bytes_at(out, byte / BLOCK * matrices.out_strip_stride + row * matrices.out_row_stride + byte % BLOCK);
      std::memset(to, 0, element_size);
      if (byte < matrices.row_length)
        source.copy(to, bytes_at(in, byte / element_size * matrices.in_row_stride + row * element_size), element_size);
    }
}

// `config` has 16 bits each for the repeats, the blocks in one, and the blocks between two.
void fill_l1(const void* out, uint64_t config, uint32_t pattern) {
  issue(Pipe::MTE2, "create_cbuf_matrix");
  require_aligned(out);
  Int repeats = config & 0x7fff, length = (config >> 16 & 0x7fff) * BLOCK;
  Int stride = length + (config >> 32 & 0x7fff) * BLOCK;
  if (report_if_empty(!repeats || !length)) return;
  announce(Access::WRITE, {out, length, repeats, stride});
  for (Int repeat = 0; repeat < repeats; repeat++)
    std::fill_n(reinterpret_cast<uint32_t*>(bytes_at(out, repeat * stride)), length / 4, pattern);
}

// Stores L0C, which holds strips of 16 sums of 4 bytes, to global memory as a row-major matrix.
void store_product(const void* out, const void* in, uint64_t shape, uint64_t config) {
  issue(Pipe::FIX, "a matmul's store");
  constexpr Int STRIP = 64;                 // bytes
  constexpr Int TO_FP16 = 1, TO_BF16 = 16;  // F322F16 and F322BF16 of QuantMode_t
  Int conversion = config >> 34 & 0xff, strip_stride = (config & 0xffff) * STRIP;
  bool narrows = conversion == TO_FP16 || conversion == TO_BF16, is_row_major = config >> 43 & 1;
  Int size = narrows ? 2 : 4, columns = shape >> 4 & 0xfff;
  Int row_length = columns * 4, rows = shape >> 16 & 0xffff, out_stride = (shape >> 32) * size;
  if ((conversion && !narrows) || (narrows && registers.adds_atomically) || !is_row_major)
    form_not_emulated("with quantisation, ReLU or an NZ result");
  if (count_if_empty(!rows || !row_length)) return;
  announce(Access::READ, {in, rows * STRIP, ceil_div(row_length, STRIP), strip_stride});
  announce(Access::WRITE, {out, columns * size, rows, out_stride});
  for (Int row = 0; row < rows; row++)
    for (Int column = 0; column < row_length; column += STRIP) {
      char *from = bytes_at(in, column / STRIP * strip_stride + row * STRIP),
           *to = bytes_at(out, row * out_stride + column / 4 * size);
      Int length = std::min(STRIP, row_length - column);
      auto* sums = reinterpret_cast<const float*>(from);
      if (narrows)
        std::transform(sums, sums + length / 4, reinterpret_cast<uint16_t*>(to),
                       conversion == TO_FP16 ? Fp16Format::narrow : Bf16Format::narrow);
      else if (!registers.adds_atomically)
        std::memcpy(to, from, length);
      else if (registers.atomic_type == Type::F32)
        add_to<float>(to, from, length);
      else
        add_to<uint32_t>(to, from, length);
    }
}

}  // namespace emulator
