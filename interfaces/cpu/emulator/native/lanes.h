// Which elements a vector instruction works on, and how they get from an operand into an array and back.
#pragma once
#include <array>

#include "elements.h"
#include "memory.h"
#include "report.h"

namespace emulator {

constexpr Int REPEAT = 8 * BLOCK;  // bytes
constexpr Int MAX_REPEATS = 255;

// One repeat's elements. A double holds any of them exactly, so each operation is written once for all types.
using Values = std::array<double, REPEAT>;

// The active lanes of each repeat of one instruction.
class Lanes {
 public:
  // Consecutive repeats whose last active lane is the same.
  struct Stretch {
    Int first, repeats, extent;
  };

  // As the mask register says, for elements of this size.
  Lanes(Int element_size, Int repeats) : width_(REPEAT / element_size) {
    if (registers.mask_counts) {
      Int elements = static_cast<uint32_t>(registers.mask[0]);
      stretches_ = {{{0, elements / width_, width_}, {elements / width_, elements % width_ != 0, elements % width_}}};
    } else {
      require_at_most("repeat count", repeats, MAX_REPEATS);
      if (width_ > 128) form_not_emulated("on bytes, under a mask of bits");
      bits_ = (Bits(registers.mask[1]) << 64 | registers.mask[0]) & ~Bits(0) >> (128 - width_);
      if (!bits_) report(kind::EMPTY_INSTRUCTION, text("%s runs under a mask of all zeros", instruction));
      has_gaps_ = (bits_ & (bits_ + 1)) != 0;
      uint64_t high = bits_ >> 64, low = bits_;
      Int extent = high ? 128 - __builtin_clzll(high) : low ? 64 - __builtin_clzll(low) : 0;
      stretches_ = {{{0, extent ? repeats : 0, extent}, {}}};
    }
    statistics.empty_vector_instructions += !stretches_[0].repeats && !stretches_[1].repeats;
  }

  // Every lane of each repeat that has any. Those past a tile's end hold whatever follows it, and nothing says where
  // that begins. So only the first block of a repeat is checked for races.
  Lanes whole() const {
    Lanes lanes = *this;
    lanes.has_gaps_ = false;
    lanes.overhangs_ = true;
    for (Stretch& stretch : lanes.stretches_) stretch.extent = width_;
    return lanes;
  }

  Int width() const { return width_; }
  const std::array<Stretch, 2>& stretches() const { return stretches_; }
  bool is_active(Int lane) const { return !has_gaps_ || (bits_ >> lane & 1); }

  // Calls function(repeat, extent) for each repeat.
  template <class Function>
  void for_each(Function function) const {
    for (const Stretch& stretch : stretches_)
      for (Int repeat = stretch.first; repeat < stretch.first + stretch.repeats; repeat++)
        function(repeat, stretch.extent);
  }

  void announce(Access access, const Operand& operand) const {
    Int size = size_of(operand.type), per_block = BLOCK / size, stride = operand.repeat_stride * BLOCK;
    for (const Stretch& stretch : stretches_) {
      char* start = bytes_at(operand.address, stretch.first * stride);
      if (operand.block_stride == 1 && !has_gaps_) {
        if (overhangs_) announce_unused({start, stretch.extent * size, stretch.repeats, stride});
        emulator::announce(access, {start, overhangs_ ? BLOCK : stretch.extent * size, stretch.repeats, stride});
        continue;
      }
      for (Int block = 0; block * per_block < stretch.extent; block++)
        if (!has_gaps_ || (bits_ >> block * per_block & ((Bits(1) << per_block) - 1)))
          emulator::announce(access, {start + block * operand.block_stride * BLOCK, BLOCK, stretch.repeats, stride});
    }
  }

  void load(const Operand& operand, Int repeat, Int extent, Values& values) const {
    for_each_run(operand, repeat, extent, [&](auto* elements, Int first, Int count) {
      for (Int index = 0; index < count; index++) values[first + index] = elements[index];
    });
  }

  void store(const Operand& operand, Int repeat, Int extent, const Values& values) const {
    for_each_run(operand, repeat, extent, [&](auto* elements, Int first, Int count) {
      if (has_gaps_) {
        for (Int index = 0; index < count; index++)
          if (is_active(first + index)) assign(elements[index], values[first + index]);
      } else {
        for (Int index = 0; index < count; index++) assign(elements[index], values[first + index]);
      }
    });
  }

  // An integer that does not fit wraps around.
  template <class Element>
  static void assign(Element& element, double value) {
    if constexpr (std::is_integral_v<Element>)
      element = static_cast<Element>(static_cast<Int>(value));
    else
      element = static_cast<float>(value);
  }

 private:
  using Bits = unsigned __int128;

  // Calls function(typed pointer, first lane, number of lanes) for each contiguous part of a repeat.
  template <class Function>
  static void for_each_run(const Operand& operand, Int repeat, Int extent, Function function) {
    with_type(operand.type, [&](auto element) {
      auto* start =
          reinterpret_cast<decltype(element)*>(bytes_at(operand.address, repeat * operand.repeat_stride * BLOCK));
      Int run = operand.block_stride == 1 ? extent : BLOCK / sizeof element;
      for (Int first = 0; first < extent; first += run)
        function(start + first * operand.block_stride, first, std::min(run, extent - first));
    });
  }

  Int width_;
  Bits bits_ = 0;
  bool has_gaps_ = false, overhangs_ = false;
  std::array<Stretch, 2> stretches_;
};

}  // namespace emulator
