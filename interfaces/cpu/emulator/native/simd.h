// The 950's vector unit. A vector function loads UB into registers of 256 bytes, computes there, and stores them.
//
// We assume that vector functions run in order. Within one, a load needs a mem_bar to see an earlier store.
#pragma once
#include "core.h"

namespace emulator::simd {

constexpr Int BYTES = 256;

struct Register {
  uint8_t bytes[BYTES];
  // A load fills all lanes, whatever is in use. So its read is checked only when an instruction uses some of them.
  const char* unchecked_source = nullptr;
  float source_per_byte = 1;  // bytes of memory for each byte of the register
};

// It has a bit for each byte of a register. A lane is active if the bit of its first byte is set.
struct Predicate {
  uint64_t words[BYTES / 64];

  bool operator[](Int byte) const { return words[byte / 64] >> byte % 64 & 1; }
  void set(Int byte, bool value) { words[byte / 64] |= uint64_t(value) << byte % 64; }
  Int extent(Int lane_size) const;  // in bytes, to the end of the last active lane
};

// A register with the type of its lanes. Like Pointer, it spares each intrinsic a template.
struct Vector {
  Register* content;
  Type type;

  Vector(Register& content, Type type) : content(&content), type(type) {}
  template <class Typed, class Element = typename Typed::Element>
  Vector(const Typed& typed);
  template <class Wrapper, class = typename Wrapper::RegType, class = void>
  Vector(const Wrapper& wrapper) : Vector(wrapper.reg) {}

  double operator[](Int lane) const;
  void set(Int lane, double value) const;
  void use(Int bytes) const;  // checks the read that filled so many of its bytes
};

// Predicates (simd_predicates.cpp).
enum class Logic { AND, OR, XOR, NOT };
Predicate first_lanes(Int count, Int lane_size);
Predicate combine(Logic op, const Predicate& left, const Predicate& right, const Predicate& mask);
Predicate widened_half(const Predicate& in, bool is_upper);
void interleave(Predicate& low, Predicate& high, Predicate left, Predicate right, Int lane_size, bool undoes);
void load(Predicate& out, const void* from, bool doubles_bits);
void store(const Predicate& in, const void* to, bool halves_bits);

// Where the byte at `index` of two interleaved registers comes from, in the two plain ones.
constexpr Int plain_index(Int index, Int lane_size) {
  Int lane = index / lane_size;
  return lane % 2 * BYTES + lane / 2 * lane_size + index % lane_size;
}

// Loads, stores and moves between lanes (simd_moves.cpp).
enum class Spread { PLAIN, UNALIGNED, ONE_ELEMENT, ONE_BLOCK, TWICE_AS_WIDE, FOUR_TIMES_AS_WIDE, EVEN, ODD, TO_BLOCKS };
void load(Vector out, const void* from, Spread spread, Int element_size);
void store(Vector in, const void* to, Int lane_size, Int low_bytes, const Predicate& mask);
void store_first(Vector in, const void* to, Int bytes);
void gather(Vector out, const void* table, Vector indices, const Predicate& mask);
void scatter(Vector in, const void* table, Vector indices, const Predicate& mask);
void spread_first(Vector out, Vector in, const Predicate& mask);
void select(Vector out, Vector if_set, Vector if_clear, const Predicate& mask);
void permute(Vector out, Vector table, Vector indices);
void interleave(Vector low, Vector high, Vector left, Vector right, bool undoes);
// These three pack the active lanes of several registers into memory.
void start_appending();
void squeeze(Vector out, Vector in, const Predicate& mask);
void append_squeezed(Vector in, const void* to);

// Arithmetic (simd_math.cpp). Inactive lanes become 0, or with `merges` stay as they were.
struct Input {
  const Vector* vector;
  double scalar;

  Input(const Vector& vector) : vector(&vector), scalar(0) {}
  Input(double scalar = 0) : vector(nullptr), scalar(scalar) {}
};
struct Conversion {
  Rounding rounding = Rounding::EVEN;
  bool saturates = false;
  Int part = 0;  // which of the narrow lanes within each wide one
};
void compute(Arithmetic op, Vector out, Input left, Input right, const Predicate& mask, bool merges);
void compute(Logic op, Vector out, Vector left, Vector right, const Predicate& mask);
void multiply_add(Vector out, Vector left, Vector right, Vector term, const Predicate& mask);  // rounds once
void shift(Vector out, Vector in, Input bits, bool is_left, const Predicate& mask);
void reduce(Arithmetic op, Vector out, Vector in, const Predicate& mask, bool each_block);
void compare(Comparison op, Predicate& out, Vector left, Input right, const Predicate& mask);
void convert(Vector out, Vector in, const Predicate& mask, Conversion conversion);
void count_from(Vector out, double first, int step);

}  // namespace emulator::simd
