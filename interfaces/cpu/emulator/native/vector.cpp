// Vector arithmetic, comparisons, conversions and reductions. Each repeat reads all its inputs before it writes.
#include <cmath>
#include <cstring>
#include <functional>
#include <limits>

#include "lanes.h"
#include "pipes.h"

namespace emulator {
namespace {

constexpr int SATURATION_OFF_BIT = 59;  // of the control register

// An instruction with two inputs has narrower fields for its strides.
void check_fields(const Operand& operand, bool has_two_inputs) {
  if (!operand.address) return;
  require_aligned(operand.address);
  require_at_most("repeat stride", operand.repeat_stride, has_two_inputs ? 255 : 4095);
  require_at_most("block stride", operand.block_stride, has_two_inputs ? 255 : 65535);
}

// Calls function(repeat, extent, left values, right values) for each repeat.
template <class Function>
void for_each_input(const Lanes& lanes, const Operand& left, const Operand& right, double scalar, Function function) {
  for (const Operand* input : {&left, &right}) {
    check_fields(*input, right.address);
    if (input->address) lanes.announce(Access::READ, *input);
  }
  Values x, y;
  if (!left.address) std::fill_n(x.begin(), lanes.width(), 0);
  if (!right.address) std::fill_n(y.begin(), lanes.width(), scalar);
  lanes.for_each([&](Int repeat, Int extent) {
    if (left.address) lanes.load(left, repeat, extent, x);
    if (right.address) lanes.load(right, repeat, extent, y);
    function(repeat, extent, x, y);
  });
}

// Stores what function(repeat, extent, left values, right values) leaves in the left values.
template <class Function>
void transform(const Lanes& lanes, const Operand& out, const Operand& left, const Operand& right, double scalar,
               Function function) {
  check_fields(out, right.address);
  lanes.announce(Access::WRITE, out);
  for_each_input(lanes, left, right, scalar, [&](Int repeat, Int extent, Values& x, const Values& y) {
    function(repeat, extent, x, y);
    lanes.store(out, repeat, extent, x);
  });
}

// Calls `user` with the operation as a function of two doubles, so that its loop is compiled for that operation.
template <class User>
void with_arithmetic(Arithmetic op, User user) {
  switch (op) {
    case Arithmetic::ADD:
      return user(std::plus<double>());
    case Arithmetic::SUBTRACT:
      return user(std::minus<double>());
    case Arithmetic::MULTIPLY:
      return user(std::multiplies<double>());
    case Arithmetic::DIVIDE:
      return user(std::divides<double>());
    case Arithmetic::MAX:
      return user([](double x, double y) { return x != x || x >= y ? x : y; });  // keeps a NaN
    case Arithmetic::MIN:
      return user([](double x, double y) { return x != x || x <= y ? x : y; });
    case Arithmetic::ABS:
      return user([](double x, double) { return std::fabs(x); });
    case Arithmetic::EXP:
      return user([](double x, double) -> double { return std::exp(float(x)); });
    case Arithmetic::LOG:
      return user([](double x, double) -> double { return std::log(float(x)); });
    case Arithmetic::SQRT:
      return user([](double x, double) { return std::sqrt(x); });
    case Arithmetic::FILL:
      return user([](double, double y) { return y; });
  }
}

bool holds(Comparison op, double x, double y) {
  switch (op) {
    case Comparison::EQ:
      return x == y;
    case Comparison::NE:
      return x != y;
    case Comparison::LT:
      return x < y;
    case Comparison::LE:
      return x <= y;
    case Comparison::GT:
      return x > y;
    default:
      return x >= y;
  }
}

void round_to_integers(Rounding rounding, Values& values, Int extent) {
  auto apply = [&](auto function) {
    std::transform(values.begin(), values.begin() + extent, values.begin(), function);
  };
  switch (rounding) {
    case Rounding::EVEN:
      return apply([](double x) { return std::nearbyint(x); });
    case Rounding::AWAY:
      return apply([](double x) { return std::round(x); });
    case Rounding::FLOOR:
      return apply([](double x) { return std::floor(x); });
    case Rounding::CEILING:
      return apply([](double x) { return std::ceil(x); });
    case Rounding::TRUNCATE:
      return apply([](double x) { return std::trunc(x); });
    case Rounding::ODD:
      form_not_emulated("with this rounding");
  }
}

// NaN becomes 0. With saturation off, a finite value is left to wrap around, except into an int32.
void saturate(Type type, Values& values, Int extent) {
  auto [least, most] = with_type(type, [](auto element) {
    using Limits = std::numeric_limits<decltype(element)>;
    return std::pair<double, double>(Limits::lowest(), Limits::max());
  });
  double wraps_below = (registers.control >> SATURATION_OFF_BIT & 1) && type != Type::S32 ? 1e18 : 0;
  for (Int lane = 0; lane < extent; lane++) {
    double x = values[lane], clamped = x < least ? least : x > most ? most : x;
    values[lane] = x != x ? 0 : std::fabs(x) < wraps_below ? x : clamped;
  }
}

Operand as_bits(Operand operand) {
  operand.type = plain_bits(size_of(operand.type));
  return operand;
}

// One bit for each lane of each repeat, packed.
void announce_bits(Access access, const Lanes& lanes, const void* bits) {
  for (const Lanes::Stretch& stretch : lanes.stretches()) {
    Int stride = lanes.width() / 8;
    announce(access, {bytes_at(bits, stretch.first * stride), ceil_div(stretch.extent, 8), stretch.repeats, stride});
  }
}

}  // namespace

void compute(const char* name, Arithmetic op, Operand out, Operand left, Operand right, double scalar, Int repeats) {
  issue(Pipe::V, name);
  Lanes lanes(size_of(out.type), repeats);
  transform(lanes, out, left, right, scalar, [&](Int, Int extent, Values& x, const Values& y) {
    with_arithmetic(op, [&](auto function) {
      for (Int lane = 0; lane < extent; lane++) x[lane] = function(x[lane], y[lane]);
    });
  });
}

// A comparison ignores which lanes the mask names.
void compare(const char* name, Comparison op, const void* bits, Operand left, Operand right, double scalar,
             Int repeats) {
  issue(Pipe::V, name);
  require_aligned(bits, 8);
  Lanes lanes = Lanes(size_of(left.type), repeats).whole();
  announce_bits(Access::WRITE, lanes, bits);
  for_each_input(lanes, left, right, scalar, [&](Int repeat, Int extent, const Values& x, const Values& y) {
    char* packed = bytes_at(bits, repeat * extent / 8);
    for (Int first = 0; first < extent; first += 8) {
      int byte = 0;
      for (Int bit = 0; bit < 8; bit++) byte |= holds(op, x[first + bit], y[first + bit]) << bit;
      packed[first / 8] = byte;
    }
  });
}

void convert(const char* name, Rounding rounding, double scale, Operand out, Operand in, Int repeats) {
  issue(Pipe::V, name);
  bool gives_integers = !is_float(out.type) || (in.type == Type::F32 && out.type == Type::F32);
  if (!gives_integers && rounding != Rounding::EVEN) form_not_emulated("with this rounding");
  Lanes lanes(std::max(size_of(out.type), size_of(in.type)), repeats);
  transform(lanes, out, in, {}, 0, [&](Int, Int extent, Values& x, const Values&) {
    if (scale != 1)
      for (Int lane = 0; lane < extent; lane++) x[lane] *= scale;
    if (gives_integers) round_to_integers(rounding, x, extent);
    if (!is_float(out.type)) saturate(out.type, x, extent);
  });
}

// The output's repeat stride counts the results of whole repeats, not blocks.
void reduce(const char* name, Arithmetic op, bool each_block, Operand out, Operand in, Int repeats) {
  issue(Pipe::V, name);
  require_aligned(in.address);
  Int size = size_of(in.type), group = (each_block ? BLOCK : REPEAT) / size;
  Lanes lanes(size, repeats);
  Int stride = out.repeat_stride * (lanes.width() / group) * size;
  lanes.announce(Access::READ, in);
  for (const Lanes::Stretch& stretch : lanes.stretches()) {
    Int length = ceil_div(stretch.extent, group) * size;
    announce(Access::WRITE, {bytes_at(out.address, stretch.first * stride), length, stretch.repeats, stride});
  }
  Values x;
  lanes.for_each([&](Int repeat, Int extent) {
    lanes.load(in, repeat, extent, x);
    for (Int first = 0; first < extent; first += group) {
      double total = 0;
      bool has_any = false;
      with_arithmetic(op, [&](auto function) {
        for (Int lane = first; lane < std::min(first + group, extent); lane++) {
          if (!lanes.is_active(lane)) continue;
          total = has_any ? function(total, x[lane]) : x[lane];
          has_any = true;
        }
      });
      if (!has_any) continue;
      char* result = bytes_at(out.address, repeat * stride + first / group * size);
      with_type(out.type, [&](auto element) { Lanes::assign(*reinterpret_cast<decltype(element)*>(result), total); });
    }
  });
}

void select(Operand out, Operand if_set, Operand if_clear, Int repeats) {
  issue(Pipe::V, "vsel");
  Lanes lanes(size_of(out.type), repeats);
  const auto* bits = reinterpret_cast<const uint8_t*>(registers.selection);
  announce_bits(Access::READ, lanes, bits);
  auto choose = [&](Int repeat, Int extent, Values& x, const Values& y) {
    const uint8_t* packed = bits + repeat * lanes.width() / 8;
    for (Int lane = 0; lane < extent; lane++) x[lane] = packed[lane >> 3] >> (lane & 7) & 1 ? x[lane] : y[lane];
  };
  transform(lanes, as_bits(out), as_bits(if_set), as_bits(if_clear), 0, choose);
}

void set_selection(const void* address_of_address) {
  issue(Pipe::V, "set_cmpmask");
  announce(Access::READ, {address_of_address, 16});
  registers.selection = *static_cast<const uint32_t*>(address_of_address);
}

void copy_elements(Operand out, Operand in, Int repeats) {
  issue(Pipe::V, "vcopy");
  transform(Lanes(size_of(out.type), repeats), as_bits(out), as_bits(in), {}, 0, [](auto&&...) {});
}

}  // namespace emulator
