// From an element's Type to its C++ type, so that a loop is compiled for each and chosen once.
#pragma once
#include "core.h"

namespace emulator {

// Calls `function` with a value of that type.
template <class Function>
auto with_type(Type type, Function function) {
  switch (type) {
    case Type::F32:
      return function(float{});
    case Type::F16:
      return function(Fp16{});
    case Type::BF16:
      return function(Bf16{});
    case Type::E4M3:
      return function(E4m3{});
    case Type::S32:
      return function(int32_t{});
    case Type::U32:
      return function(uint32_t{});
    case Type::S16:
      return function(int16_t{});
    case Type::U16:
      return function(uint16_t{});
    case Type::S8:
      return function(int8_t{});
    default:
      return function(uint8_t{});
  }
}

inline Int size_of(Type type) {
  return with_type(type, [](auto element) -> Int { return sizeof element; });
}

inline bool is_float(Type type) { return type <= Type::E4M3; }

// The unsigned type of that size, as which an element moves with its bits unchanged.
inline Type plain_bits(Int size) { return size == 4 ? Type::U32 : size == 2 ? Type::U16 : Type::U8; }

constexpr Int ceil_div(Int dividend, Int divisor) { return (dividend + divisor - 1) / divisor; }

}  // namespace emulator
