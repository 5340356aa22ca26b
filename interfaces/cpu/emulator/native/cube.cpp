// The cube: from L1 into L0A and L0B, and their product in L0C.
//
// L0A and L0B hold fractals of 16 rows of one block. A row runs along k in both. L0A's fractals go along k first
// on a 910 and along m on a 950, and L0B's along n. L0C holds strips of 16 columns.
#include <cmath>
#include <cstring>
#include <vector>

#include "elements.h"
#include "memory.h"
#include "pipes.h"
#include "report.h"

namespace emulator {
namespace {

constexpr Int SIDE = 16, FRACTAL = SIDE * BLOCK;

// L1 holds strips one block wide and `height` rows high.
template <class Element>
void move_window(Layout layout, Element* __restrict out, const Element* __restrict in, Int height, Window window) {
  constexpr Int WIDTH = BLOCK / sizeof(Element), AREA = SIDE * WIDTH;
  Int strips = ceil_div(window.columns, WIDTH);
  // How far apart the fractals are in the result, along the window's rows and along its columns.
  Int down = AREA, across = AREA;
  if (layout == Layout::LEFT) down *= strips;
  if (layout == Layout::LEFT_TRANSPOSED) across *= ceil_div(ceil_div(window.rows, SIDE) * SIDE, WIDTH);
  if (layout == Layout::RIGHT) down *= ceil_div(window.columns, SIDE);
  auto place = [&](uint64_t row, uint64_t column) -> Int {
    if (layout == Layout::LEFT)
      return row / SIDE * down + column / WIDTH * across + row % SIDE * WIDTH + column % WIDTH;
    return row / WIDTH * down + column / SIDE * across + column % SIDE * WIDTH + row % WIDTH;
  };

  in += (window.first_column / WIDTH * height + window.first_row) * WIDTH;
  announce(Access::READ, {in, window.rows * BLOCK, strips, height * BLOCK});
  announce(Access::WRITE, {out, (place(window.rows - 1, window.columns - 1) + 1) * Int(sizeof(Element))});
  for (Int strip = 0; strip < strips; strip++) {
    Int columns = std::min(WIDTH, window.columns - strip * WIDTH);
    for (Int row = 0; row < window.rows; row++) {
      const Element* from = in + (strip * height + row) * WIDTH;
      Element* to = out + place(row, strip * WIDTH);
      if (columns < WIDTH || (layout != Layout::LEFT && WIDTH > SIDE))
        for (Int column = 0; column < columns; column++) out[place(row, strip * WIDTH + column)] = from[column];
      else if (layout == Layout::LEFT)
        std::memcpy(to, from, BLOCK);
      else
        for (Int column = 0; column < WIDTH; column++) to[column * WIDTH] = from[column];
    }
  }
}

// Transposes 16 x 16 bytes whose rows are a block apart. Interleaving the upper rows with the lower four times does
// that in the host's vector registers.
void transpose_quarter(const char* in, char* out) {
  using Row [[gnu::vector_size(SIDE)]] = char;
  Row rows[SIDE], next[SIDE];
  for (Int row = 0; row < SIDE; row++) std::memcpy(&rows[row], in + row * BLOCK, SIDE);
#pragma unroll
  for (int round = 0; round < 4; round++) {
#pragma unroll
    for (Int row = 0; row < SIDE / 2; row++) {
      Row upper = rows[row], lower = rows[row + SIDE / 2];
      next[2 * row] = __builtin_shufflevector(upper, lower, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
      next[2 * row + 1] =
          __builtin_shufflevector(upper, lower, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
    }
#pragma unroll
    for (Int row = 0; row < SIDE; row++) rows[row] = next[row];
  }
  for (Int row = 0; row < SIDE; row++) std::memcpy(out + row * BLOCK, &rows[row], SIDE);
}

void transpose_square(const char* in, char* upper_half, char* lower_half) {
  for (Int half = 0; half < 2; half++) {
    transpose_quarter(in + half * FRACTAL, upper_half + half * SIDE);
    transpose_quarter(in + half * FRACTAL + SIDE, lower_half + half * SIDE);
  }
}

// An operand as plain rows of `pitch` numbers, with zeros behind the first k, for the host's vector unit.
template <class Element, class Number>
void unpack(const void* fractals, Int rows, Int k, Int pitch, Int row_step, Int k_step, std::vector<Number>& numbers) {
  constexpr Int WIDTH = BLOCK / sizeof(Element);
  if (Int(numbers.size()) < rows * pitch) numbers.resize(rows * pitch);
  for (Int row = 0; row < rows; row++) {
    Number* __restrict to = numbers.data() + row * pitch;
    const char* first = bytes_at(fractals, row / SIDE * row_step * FRACTAL + row % SIDE * BLOCK);
    for (Int block = 0; block * WIDTH < k; block++) {
      const auto* __restrict from = reinterpret_cast<const Element*>(first + block * k_step * FRACTAL);
      for (Int index = 0; index < WIDTH; index++) to[block * WIDTH + index] = from[index];
    }
    std::fill(to + k, to + pitch, 0);
  }
}

constexpr Int MX_BLOCK = 32;  // values that share a scale

const char* scales_of(const void* operand) {
  uint64_t address = reinterpret_cast<uint64_t>(operand);
  return reinterpret_cast<char*>((address < L0B_BASE ? L0A_SCALES_BASE : L0B_SCALES_BASE) +
                                 address % BUFFER_SPACING / 16);
}

// Multiplies unpacked rows by their scales, of which `scales` has the first row's.
template <class Number>
void apply_scales(const char* scales, Int rows, Int k, Int pitch, std::vector<Number>& numbers) {
  Int pairs = ceil_div(k, 2 * MX_BLOCK);
  for (Int row = 0; row < rows; row++)
    for (Int block = 0; block * MX_BLOCK < k; block++) {
      uint8_t code = scales[(row / SIDE * pairs + block / 2) * BLOCK + row % SIDE * 2 + block % 2];
      float scale = code == 255 ? NAN : std::ldexp(1.f, code - 127);
      for (Int index = 0; index < MX_BLOCK; index++) numbers[row * pitch + block * MX_BLOCK + index] *= scale;
    }
}

// Adds the products of one row with 16 others to 16 sums.
template <class Number, class Sum>
void add_products(const Number* __restrict row, const Number* __restrict others, Int pitch, Sum* __restrict sums) {
#pragma clang fp reassociate(on) contract(fast)
  constexpr Int AT_ONCE = 8;  // sums that share each load of `row`
  for (Int first = 0; first < SIDE; first += AT_ONCE) {
    Sum products[AT_ONCE] = {};
#pragma clang loop interleave_count(1)
    for (Int index = 0; index < pitch; index++)
#pragma unroll
      for (Int other = 0; other < AT_ONCE; other++)
        products[other] += Sum(row[index]) * Sum(others[(first + other) * pitch + index]);
    for (Int other = 0; other < AT_ONCE; other++) sums[first + other] += products[other];
  }
}

template <class Element, class Number, class Sum, bool IS_SCALED = false>
void multiply_as(const void* out, const void* left, const void* right, Int m, Int k, Int n, Int left_fractals,
                 bool starts_sum) {
  static std::vector<Number> x, y;
  Int pitch = ceil_div(k, 32) * 32, strips = ceil_div(n, SIDE), height = ceil_div(m, SIDE) * SIDE;
  unpack<Element>(left, m, k, pitch, is_950 ? 1 : left_fractals, is_950 ? height / SIDE : 1, x);
  if (IS_SCALED) apply_scales(scales_of(left), m, k, pitch, x);
  for (Int strip = 0; strip < strips; strip++) {
    unpack<Element>(bytes_at(right, strip * FRACTAL), SIDE, k, pitch, 1, strips, y);
    if (IS_SCALED) apply_scales(scales_of(right) + strip * ceil_div(k, 2 * MX_BLOCK) * BLOCK, SIDE, k, pitch, y);
    Int columns = std::min(SIDE, n - strip * SIDE);
    for (Int row = 0; row < m; row++) {
      Sum* result = reinterpret_cast<Sum*>(bytes_at(out)) + (strip * height + row) * SIDE;
      Sum sums[SIDE] = {};
      if (!starts_sum) std::copy_n(result, SIDE, sums);
      add_products(x.data() + row * pitch, y.data(), pitch, sums);
      std::copy_n(sums, columns, result);
    }
  }
}

// Returns whether there is anything to multiply.
bool start_product(Type type, const void* out, const void* left, const void* right, Int m, Int k, Int n,
                   Int left_fractals) {
  issue(Pipe::M, "mad");
  for (Int size : {m, k, n}) require_at_most("size", size, 4095);
  if (report_if_empty(!m || !k || !n)) return false;
  announce(Access::READ, {left, ceil_div(m, SIDE) * left_fractals * FRACTAL});
  announce(Access::READ, {right, ceil_div(n, SIDE) * ceil_div(k * size_of(type), BLOCK) * FRACTAL});
  announce(Access::WRITE, {out, ceil_div(m, SIDE) * ceil_div(n, SIDE) * SIDE * SIDE * 4});
  return true;
}

void check_load(const char* name, const void* out, const void* in) {
  issue(Pipe::MTE1, name);
  require_aligned(out, FRACTAL);
  require_aligned(in);
}

}  // namespace

// The chip's instruction unfolds a convolution's input. A matmul uses it with a filter of 1 x 1.
void load_window(Layout layout, const void* out, const void* in, Int element_size, Window window) {
  check_load("img2colv2", out, in);
  Int height = registers.feature_map[window.uses_second_map] & 0xffff;
  if (window.first_row + window.rows > ceil_div(height, SIDE) * SIDE ||
      window.first_column + window.columns > ceil_div(window.channels, SIDE) * SIDE + SIDE)
    report(kind::SUSPECT, "img2colv2 reads beyond its feature map");
  if (window.rows <= 0 || window.columns <= 0) {
    statistics.empty_copies++;
    return;
  }
  if (window.first_column * element_size % BLOCK) form_not_emulated("from the middle of a block");
  with_type(plain_bits(element_size), [&](auto element) {
    using Element = decltype(element);
    move_window(layout, reinterpret_cast<Element*>(bytes_at(out)), static_cast<const Element*>(in), height, window);
  });
}

void load_fractals(const void* out, const void* in, Int first, Int count, Int in_stride, Int out_gap) {
  check_load("load2d", out, in);
  require_at_most("repeat count", count, 255);
  if (report_if_empty(!count)) return;
  announce(Access::READ, {bytes_at(in, first * FRACTAL), FRACTAL, count, in_stride * FRACTAL});
  announce(Access::WRITE, {out, FRACTAL, count, (out_gap + 1) * FRACTAL});
  for (Int index = 0; index < count; index++)
    std::memcpy(bytes_at(out, index * (out_gap + 1) * FRACTAL), bytes_at(in, (first + index * in_stride) * FRACTAL),
                FRACTAL);
}

// Each square of 32 x 32 bytes becomes two fractals, with `half_gap` others between them.
void load_transposed_squares(const void* out, const void* in, Int first, Int count, Int in_stride, Int out_gap,
                             Int half_gap) {
  check_load("load2d_transpose", out, in);
  require_at_most("repeat count", count, 255);
  statistics.empty_copies += !count;
  constexpr Int SQUARE = 2 * FRACTAL;
  Int out_stride = (out_gap + 1) * FRACTAL, second_half = (half_gap + 1) * FRACTAL;
  announce(Access::READ, {bytes_at(in, first * SQUARE), SQUARE, count, in_stride * SQUARE});
  for (Int half : {Int(0), second_half}) announce(Access::WRITE, {bytes_at(out, half), FRACTAL, count, out_stride});
  for (Int index = 0; index < count; index++) {
    char* to = bytes_at(out, index * out_stride);
    transpose_square(bytes_at(in, (first + index * in_stride) * SQUARE), to, to + second_half);
  }
}

void load_strips(const void* out, const void* in, Int element_size, Fractals fractals, bool transposes) {
  check_load("load2d", out, in);
  auto [first_row, first_strip, rows, strips, in_stride, out_stride] = fractals;
  if (report_if_empty(!rows || !strips)) return;
  const char* from = bytes_at(in, (first_strip * in_stride + first_row) * FRACTAL);
  announce(Access::READ, {from, rows * FRACTAL, strips, in_stride * FRACTAL});
  if (!transposes) {
    announce(Access::WRITE, {out, rows * FRACTAL, strips, out_stride * FRACTAL});
    for (Int strip = 0; strip < strips; strip++)
      std::memcpy(bytes_at(out, strip * out_stride * FRACTAL), from + strip * in_stride * FRACTAL, rows * FRACTAL);
    return;
  }
  if ((element_size == 1 && rows % 2) || (element_size == 4 && strips % 2))
    report(kind::SUSPECT, "load2d transposes half a square");
  with_type(plain_bits(element_size), [&](auto element) {
    using Element = decltype(element);
    constexpr Int WIDTH = BLOCK / sizeof element;
    Int height = fractals.rows * SIDE, width = fractals.strips * WIDTH;
    announce(Access::WRITE, {out, width * BLOCK, ceil_div(height, WIDTH), fractals.out_stride * FRACTAL});
    auto place = [](Int row, Int column, Int stride) {
      return (column / WIDTH * stride * SIDE + row) * WIDTH + column % WIDTH;
    };
    auto* __restrict to = reinterpret_cast<Element*>(bytes_at(out));
    for (Int row = 0; row < height; row++)
      for (Int strip = 0; strip < width; strip += WIDTH) {
        const Element* block = reinterpret_cast<const Element*>(from) + place(row, strip, fractals.in_stride);
        Element* column = to + place(strip, row, fractals.out_stride);
        for (Int index = 0; index < WIDTH; index++) column[index * WIDTH] = block[index];
      }
  });
}

void load_scales(const void* out, const void* in, Fractals blocks) {
  issue(Pipe::MTE1, "a load of scales");
  require_aligned(in);
  if (report_if_empty(!blocks.rows || !blocks.strips)) return;
  const char* from = bytes_at(in, (blocks.first_row * blocks.in_stride + blocks.first_strip) * BLOCK);
  announce(Access::READ, {from, blocks.strips * BLOCK, blocks.rows, blocks.in_stride * BLOCK});
  announce(Access::WRITE, {out, blocks.strips * BLOCK, blocks.rows, blocks.out_stride * BLOCK});
  for (Int row = 0; row < blocks.rows; row++)
    std::memcpy(bytes_at(out, row * blocks.out_stride * BLOCK), from + row * blocks.in_stride * BLOCK,
                blocks.strips * BLOCK);
}

void multiply_scaled(const void* out, const void* left, const void* right, Int m, Int k, Int n, bool starts_sum) {
  if (!start_product(Type::E4M3, out, left, right, m, k, n, ceil_div(k, BLOCK))) return;
  if (k % (2 * MX_BLOCK)) end_task(kind::FAULT, "mad_mx gets a k that is no multiple of 64");
  announce(Access::READ, {scales_of(left), ceil_div(m, SIDE) * k / 2});
  announce(Access::READ, {scales_of(right), ceil_div(n, SIDE) * k / 2});
  multiply_as<E4m3, float, float, true>(out, left, right, m, k, n, 0, starts_sum);
}

// With `pads_k`, the rows of an fp32 left operand take up a multiple of 16 elements.
void multiply(Type type, const void* out, const void* left, const void* right, Int m, Int k, Int n, bool pads_k,
              bool starts_sum) {
  Int left_fractals = pads_k && type == Type::F32 ? ceil_div(k, SIDE) * 2 : ceil_div(k * size_of(type), BLOCK);
  if (!start_product(type, out, left, right, m, k, n, left_fractals)) return;
  auto run = type == Type::S8               ? multiply_as<int8_t, int16_t, int32_t>
             : type == Type::E4M3 && is_950 ? multiply_as<E4m3, float, float>
             : type == Type::F32            ? multiply_as<float, float, float>
             : type == Type::F16            ? multiply_as<Fp16, float, float>
             : type == Type::BF16           ? multiply_as<Bf16, float, float>
                                            : nullptr;
  if (!run) form_not_emulated("of this type");
  run(out, left, right, m, k, n, left_fractals, starts_sum);
}

}  // namespace emulator
