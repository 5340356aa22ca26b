#include <cmath>
#include <cstring>
#include <limits>

#include "elements.h"
#include "report.h"
#include "simd.h"

namespace emulator::simd {
namespace {

// A double holds every lane exactly, and rounding its result again is the same as rounding once.
template <class Element>
Element as_lane(double value) {
  if constexpr (std::is_integral_v<Element>) return Element(int64_t(value));
  return Element(value);
}

template <class Element>
Element* lanes_of(Register& content) {
  return reinterpret_cast<Element*>(content.bytes);
}

double evaluate(Arithmetic op, double left, double right) {
  switch (op) {
    case Arithmetic::ADD:
      return left + right;
    case Arithmetic::SUBTRACT:
      return left - right;
    case Arithmetic::MULTIPLY:
      return left * right;
    case Arithmetic::DIVIDE:
      return left / right;
    case Arithmetic::MAX:
      return left != left || left > right ? left : right;
    case Arithmetic::MIN:
      return left != left || left < right ? left : right;
    case Arithmetic::ABS:
      return std::fabs(left);
    case Arithmetic::EXP:
      return std::exp(left);
    case Arithmetic::LOG:
      return std::log(left);
    case Arithmetic::SQRT:
      return std::sqrt(left);
    default:
      return left;
  }
}

double as_type(Type type, double value) {
  return with_type(type, [&](auto element) -> double { return as_lane<decltype(element)>(value); });
}

double whole_number(double value, Rounding rounding) {
  switch (rounding) {
    case Rounding::EVEN:
      return std::nearbyint(value);
    case Rounding::AWAY:
      return std::round(value);
    case Rounding::FLOOR:
      return std::floor(value);
    case Rounding::CEILING:
      return std::ceil(value);
    default:
      return std::trunc(value);
  }
}

double nearest_float(Type type, double value, Rounding rounding) {
  double even = as_type(type, value), mirrored = 2 * value - even;
  if (rounding == Rounding::EVEN || even == value) return even;
  if (rounding != Rounding::AWAY) form_not_emulated("with this rounding");
  bool is_tie = as_type(type, mirrored) == mirrored;
  return is_tie && std::fabs(mirrored) > std::fabs(even) ? mirrored : even;
}

double saturated(Type type, double value) {
  if (value != value) return 0;
  if (is_float(type)) {
    double most = type == Type::E4M3 ? 448 : type == Type::F16 ? 65504 : 0x1.fep127;
    return std::clamp(value, -most, most);
  }
  return with_type(type, [&](auto element) {
    using Limits = std::numeric_limits<decltype(element)>;
    return std::clamp<double>(value, Limits::lowest(), Limits::max());
  });
}

}  // namespace

double Vector::operator[](Int lane) const {
  return with_type(type, [&](auto element) -> double { return lanes_of<decltype(element)>(*content)[lane]; });
}

void Vector::set(Int lane, double value) const {
  with_type(type,
            [&](auto element) { lanes_of<decltype(element)>(*content)[lane] = as_lane<decltype(element)>(value); });
}

void compute(Arithmetic op, Vector out, Input left, Input right, const Predicate& mask, bool merges) {
  with_type(out.type, [&](auto element) {
    using Element = decltype(element);
    constexpr Int SIZE = sizeof element;
    Int bytes = mask.extent(SIZE);
    for (Input input : {left, right})
      if (input.vector) input.vector->use(bytes);
    auto value = [](Input input, Int lane) -> double {
      return input.vector ? lanes_of<Element>(*input.vector->content)[lane] : as_lane<Element>(input.scalar);
    };
    Register result{};
    if (merges) std::memcpy(result.bytes, out.content->bytes, BYTES);
    for (Int lane = 0; lane < bytes / SIZE; lane++)
      if (mask[lane * SIZE])
        lanes_of<Element>(result)[lane] = as_lane<Element>(evaluate(op, value(left, lane), value(right, lane)));
    *out.content = result;
  });
}

void compute(Logic op, Vector out, Vector left, Vector right, const Predicate& mask) {
  Int size = size_of(out.type), bytes = mask.extent(size);
  left.use(bytes), right.use(bytes);
  Register result{};
  for (Int byte = 0; byte < bytes; byte++) {
    int a = left.content->bytes[byte], b = right.content->bytes[byte];
    if (mask[byte - byte % size])
      result.bytes[byte] = op == Logic::AND ? a & b : op == Logic::OR ? a | b : op == Logic::XOR ? a ^ b : ~a;
  }
  *out.content = result;
}

void multiply_add(Vector out, Vector left, Vector right, Vector term, const Predicate& mask) {
  Int size = size_of(out.type), bytes = mask.extent(size);
  for (Vector input : {left, right, term}) input.use(bytes);
  Register result{};
  for (Int lane = 0; lane < bytes / size; lane++)
    if (mask[lane * size]) Vector(result, out.type).set(lane, left[lane] * right[lane] + term[lane]);
  *out.content = result;
}

// Negative bits shift the other way.
void shift(Vector out, Vector in, Input bits, bool is_left, const Predicate& mask) {
  Int size = size_of(out.type), bytes = mask.extent(size);
  in.use(bytes);
  if (bits.vector) bits.vector->use(bytes);
  Register result{};
  for (Int lane = 0; lane < bytes / size; lane++) {
    Int value = Int(in[lane]), count = Int(bits.vector ? (*bits.vector)[lane] : bits.scalar);
    Int left = std::clamp<Int>(is_left ? count : -count, -32, 32);
    if (mask[lane * size])
      Vector(result, out.type).set(lane, int32_t(left < 0 ? value >> -left : uint64_t(value) << left));
  }
  *out.content = result;
}

// The results go to the first lanes. After the maximum or minimum of a whole register comes its index.
void reduce(Arithmetic op, Vector out, Vector in, const Predicate& mask, bool each_block) {
  Int size = size_of(in.type), lanes = (each_block ? BLOCK : BYTES) / size;
  in.use(mask.extent(size));
  Register result{};
  for (Int group = 0; group < BYTES / size / lanes; group++) {
    double start = op == Arithmetic::MAX ? -INFINITY : INFINITY;
    double total = op == Arithmetic::ADD ? 0 : is_float(in.type) ? start : saturated(in.type, start);
    Int place = 0;
    for (Int lane = group * lanes; lane < (group + 1) * lanes; lane++) {
      double next = mask[lane * size] ? evaluate(op, total, in[lane]) : total;
      if (next != total) place = lane;
      total = next;
    }
    Vector(result, out.type).set(group, total);
    if (op != Arithmetic::ADD && !each_block) Vector(result, plain_bits(size)).set(1, place);
  }
  *out.content = result;
}

void compare(Comparison op, Predicate& out, Vector left, Input right, const Predicate& mask) {
  Int size = size_of(left.type), bytes = mask.extent(size);
  left.use(bytes);
  if (right.vector) right.vector->use(bytes);
  Predicate result{};
  for (Int lane = 0; lane < bytes / size; lane++) {
    double a = left[lane], b = right.vector ? (*right.vector)[lane] : as_type(left.type, right.scalar);
    bool holds[] = {a == b, a != b, (a < b), a <= b, (a > b), a >= b};  // in the order of Comparison
    result.set(lane * size, mask[lane * size] && holds[int(op)]);
  }
  out = result;
}

void convert(Vector out, Vector in, const Predicate& mask, Conversion conversion) {
  instruction = "vcvt";
  constexpr int OVERRIDES_SATURATION = 60, WRAPS = 59;  // bits of the control register
  bool saturates =
      registers.control >> OVERRIDES_SATURATION & 1 ? !(registers.control >> WRAPS & 1) : conversion.saturates;
  Int from = size_of(in.type), to = size_of(out.type), wide = std::max(from, to);
  Register result = *in.content;  // which keeps its unchecked read
  std::memset(result.bytes, 0, BYTES);
  for (Int byte = 0; byte < BYTES; byte += wide) {
    Int source = byte / from + (from < wide) * conversion.part, target = byte / to + (to < wide) * conversion.part;
    if (!mask[source * from]) continue;
    double value = in[source];
    if (!is_float(out.type) || in.type == out.type) {
      value = whole_number(value, conversion.rounding);
      if (!is_float(out.type) && (saturates || !(std::fabs(value) < 1e18))) value = saturated(out.type, value);
    } else {
      value = nearest_float(out.type, saturates && to < from ? saturated(out.type, value) : value, conversion.rounding);
    }
    Vector(result, out.type).set(target, value);
  }
  *out.content = result;
}

void count_from(Vector out, double first, int step) {
  *out.content = {};
  for (Int lane = 0; lane < BYTES / size_of(out.type); lane++) out.set(lane, first + step * lane);
}

}  // namespace emulator::simd
