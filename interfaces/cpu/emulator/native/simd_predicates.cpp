#include <cstring>

#include "memory.h"
#include "pipes.h"
#include "report.h"
#include "simd.h"

namespace emulator::simd {

Int Predicate::extent(Int lane_size) const {
  Int end = BYTES;
  while (end && !(*this)[end - lane_size]) end -= lane_size;
  return end;
}

Predicate first_lanes(Int count, Int lane_size) {
  Predicate out{};
  for (Int byte = 0; byte < std::min(count * lane_size, BYTES); byte += lane_size) out.set(byte, true);
  return out;
}

Predicate combine(Logic op, const Predicate& left, const Predicate& right, const Predicate& mask) {
  Predicate out;
  for (Int word = 0; word < BYTES / 64; word++) {
    uint64_t a = left.words[word], b = right.words[word];
    out.words[word] = mask.words[word] & (op == Logic::AND   ? a & b
                                          : op == Logic::OR  ? a | b
                                          : op == Logic::XOR ? a ^ b
                                                             : ~a);
  }
  return out;
}

Predicate widened_half(const Predicate& in, bool is_upper) {
  Predicate out{};
  for (Int byte = 0; byte < BYTES / 2; byte++) out.set(2 * byte, in[byte + is_upper * BYTES / 2]);
  return out;
}

void interleave(Predicate& low, Predicate& high, Predicate left, Predicate right, Int lane_size, bool undoes) {
  Predicate out[2] = {}, in[2] = {left, right};
  for (Int index = 0; index < 2 * BYTES; index++) {
    Int plain = plain_index(index, lane_size), to = undoes ? plain : index, from = undoes ? index : plain;
    out[to / BYTES].set(to % BYTES, in[from / BYTES][from % BYTES]);
  }
  low = out[0], high = out[1];
}

void load(Predicate& out, const void* from, bool doubles_bits) {
  issue(Pipe::V, "plds");
  Int length = sizeof(Predicate) >> doubles_bits;
  require_aligned(from, length);
  announce(Access::READ, {from, length});
  Predicate stored{};
  std::memcpy(&stored, from, length);
  out = {};
  for (Int byte = 0; byte < BYTES; byte++) out.set(byte, stored[byte >> doubles_bits]);
}

void store(const Predicate& in, const void* to, bool halves_bits) {
  issue(Pipe::V, "psts");
  Int length = sizeof(Predicate) >> halves_bits;
  require_aligned(to, length);
  announce(Access::WRITE, {to, length});
  Predicate stored{};
  for (Int bit = 0; bit < BYTES >> halves_bits; bit++) stored.set(bit, in[bit << halves_bits]);
  std::memcpy(bytes_at(to), &stored, length);
}

}  // namespace emulator::simd
