// The chip's 8-bit and 16-bit floats, in software: before version 15, clang has none of them on x86.
#pragma once
#include <cstdint>
#include <type_traits>

namespace emulator {

constexpr uint32_t bits_of(float value) { return __builtin_bit_cast(uint32_t, value); }
constexpr float from_bits(uint32_t bits) { return __builtin_bit_cast(float, bits); }

// All formats round to nearest, with ties to even.
struct Bf16Format {
  using Bits = uint16_t;
  static constexpr float widen(uint32_t bits) { return from_bits(bits << 16); }
  static constexpr uint16_t narrow(float value) {
    uint32_t bits = bits_of(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

struct Fp16Format {
  using Bits = uint16_t;
  static constexpr float widen(uint32_t bits) {
    uint32_t sign = (bits & 0x8000) << 16, magnitude = (bits & 0x7fff) << 13;
    bool is_finite = (bits & 0x7c00) != 0x7c00;
    return from_bits(sign | (is_finite ? bits_of(from_bits(magnitude) * 0x1p112f) : magnitude | 0x7f800000));
  }
  static constexpr uint16_t narrow(float value) {
    uint32_t sign = bits_of(value) >> 16 & 0x8000, magnitude = bits_of(value) & 0x7fffffff;
    if (value != value) return 0x7fff;
    if (magnitude >= bits_of(65520.f)) return sign | 0x7c00;
    // Beside 0.5, a float's last bit is worth as much as a subnormal's, so the addition does the rounding.
    if (magnitude < bits_of(0x1p-14f)) return sign | (bits_of(from_bits(magnitude) + 0.5f) - bits_of(0.5f));
    return sign | (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  }
};

// It has no infinity. What is too large for 448 becomes NaN.
struct E4m3Format {
  using Bits = uint8_t;
  static constexpr float widen(uint32_t bits) {
    uint32_t sign = (bits & 0x80) << 24, magnitude = bits & 0x7f;
    return from_bits(sign | (magnitude == 0x7f ? 0x7fc00000 : bits_of(from_bits(magnitude << 20) * 0x1p120f)));
  }
  static constexpr uint8_t narrow(float value) {
    uint32_t sign = bits_of(value) >> 24 & 0x80, magnitude = bits_of(value) & 0x7fffffff;
    if (magnitude > bits_of(464.f)) return sign | 0x7f;
    if (magnitude < bits_of(0x1p-6f)) return sign | (bits_of(from_bits(magnitude) + 0x1p14f) - bits_of(0x1p14f));
    return sign | (magnitude - (120 << 23) + 0x7ffff + (magnitude >> 20 & 1)) >> 20;
  }
};

template <class Format>
struct SmallFloat {
  typename Format::Bits bits;

  SmallFloat() = default;
  template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Number>>>
  constexpr SmallFloat(Number value) : bits(Format::narrow(static_cast<float>(value))) {}
  constexpr operator float() const { return Format::widen(bits); }
};

using Bf16 = SmallFloat<Bf16Format>;
using Fp16 = SmallFloat<Fp16Format>;
using E4m3 = SmallFloat<E4m3Format>;

}  // namespace emulator
