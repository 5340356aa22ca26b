#include <cmath>
#include <cstring>

#include "elements.h"
#include "memory.h"
#include "pipes.h"
#include "report.h"
#include "simd.h"

namespace emulator::simd {
namespace {

Int appended_bytes, squeezed_bytes;

// The byte of memory that a load puts at this byte of the register, or -1 for a zero.
Int source_of(Int byte, Spread spread, Int size) {
  Int lane = byte / size, within = byte % size;
  switch (spread) {
    case Spread::ONE_ELEMENT:
      return within;
    case Spread::ONE_BLOCK:
      return byte % BLOCK;
    case Spread::TO_BLOCKS:
      return byte / BLOCK * size + within;
    case Spread::TWICE_AS_WIDE:
      return lane % 2 ? -1 : lane / 2 * size + within;
    case Spread::FOUR_TIMES_AS_WIDE:
      return lane % 4 ? -1 : lane / 4 * size + within;
    case Spread::EVEN:
    case Spread::ODD:
      return (2 * lane + (spread == Spread::ODD)) * size + within;
    default:
      return byte;
  }
}

// Calls `move` with each active lane's place in the register and in the table.
template <class Move>
void for_each_index(const char* name, Access access, const void* table, Int size, Vector indices, const Predicate& mask,
                    Move move) {
  Int step = size_of(indices.type);
  indices.use(mask.extent(step));
  issue(Pipe::V, name);
  require_aligned(table);
  for (Int byte = 0; byte < BYTES; byte += step) {
    if (!mask[byte]) continue;
    char* element = bytes_at(table, Int(indices[byte / step]) * size);
    announce(access, {element, size});
    move(byte, element);
  }
}

}  // namespace

void Vector::use(Int bytes) const {
  if (content->unchecked_source && bytes) {
    issue(Pipe::V, "vlds");
    announce(Access::READ, {content->unchecked_source, Int(std::ceil(bytes * content->source_per_byte))});
  }
  content->unchecked_source = nullptr;
}

void load(Vector out, const void* address, Spread spread, Int size) {
  issue(Pipe::V, "vlds");
  bool is_plain = spread == Spread::PLAIN || spread == Spread::UNALIGNED;
  Int length = is_plain ? BYTES : 0;
  for (Int byte = BYTES - 4 * size; !is_plain && byte < BYTES; byte++)
    length = std::max(length, source_of(byte, spread, size) + 1);
  require_aligned(address, spread == Spread::UNALIGNED ? size : std::min(length, BLOCK));
  announce_unused({address, length});
  const char* from = out.content->unchecked_source = bytes_at(address);
  out.content->source_per_byte = float(length) / BYTES;
  if (is_plain) return void(std::memcpy(out.content->bytes, from, BYTES));
  for (Int byte = 0; byte < BYTES; byte += size) {
    Int source = source_of(byte, spread, size);
    for (Int within = 0; within < size; within++)
      out.content->bytes[byte + within] = source < 0 ? 0 : from[source + within];
  }
}

// Stores the `low_bytes` of each active lane, packed.
void store(Vector in, const void* to, Int lane_size, Int low_bytes, const Predicate& mask) {
  Int bytes = mask.extent(lane_size);
  in.use(bytes);
  issue(Pipe::V, "vsts");
  require_aligned(to);
  announce(Access::WRITE, {to, bytes / lane_size * low_bytes});
  for (Int byte = 0; byte < bytes; byte += lane_size)
    if (mask[byte]) std::memcpy(bytes_at(to, byte / lane_size * low_bytes), in.content->bytes + byte, low_bytes);
}

void store_first(Vector in, const void* to, Int bytes) {
  in.use(bytes);
  issue(Pipe::V, "vsts");
  announce(Access::WRITE, {to, bytes});
  std::memcpy(bytes_at(to), in.content->bytes, bytes);
}

void gather(Vector out, const void* table, Vector indices, const Predicate& mask) {
  Register result{};
  Int size = size_of(out.type);
  for_each_index("vgather2", Access::READ, table, size, indices, mask,
                 [&](Int byte, char* element) { std::memcpy(result.bytes + byte, element, size); });
  *out.content = result;
}

void scatter(Vector in, const void* table, Vector indices, const Predicate& mask) {
  Int size = size_of(in.type);
  in.use(mask.extent(size_of(indices.type)));
  for_each_index("vscatter", Access::WRITE, table, size, indices, mask,
                 [&](Int byte, char* element) { std::memcpy(element, in.content->bytes + byte, size); });
}

void spread_first(Vector out, Vector in, const Predicate& mask) {
  Int size = size_of(out.type);
  in.use(size);
  Register result{};
  for (Int byte = 0; byte < BYTES; byte += size)
    if (mask[byte]) std::memcpy(result.bytes + byte, in.content->bytes, size);
  *out.content = result;
}

// Which lanes of the result count shows only later. So it inherits one unchecked read, and of the other we check a
// lane.
void select(Vector out, Vector if_set, Vector if_clear, const Predicate& mask) {
  Int size = size_of(out.type);
  if (if_set.content->unchecked_source && if_clear.content->unchecked_source) if_clear.use(size);
  Register result = *(if_set.content->unchecked_source ? if_set : if_clear).content;
  for (Int byte = 0; byte < BYTES; byte += size)
    std::memcpy(result.bytes + byte, (mask[byte] ? if_set : if_clear).content->bytes + byte, size);
  *out.content = result;
}

void permute(Vector out, Vector table, Vector indices) {
  Int size = size_of(out.type);
  table.use(size);
  Register result{};
  for (Int byte = 0; byte < BYTES; byte += size)
    std::memcpy(result.bytes + byte, table.content->bytes + (Int(indices[byte / size]) * size & (BYTES - 1)), size);
  *out.content = result;
}

void interleave(Vector low, Vector high, Vector left, Vector right, bool undoes) {
  Int size = size_of(left.type);
  left.use(size), right.use(size);
  Register out[2] = {}, in[2] = {*left.content, *right.content};
  for (Int index = 0; index < 2 * BYTES; index++) {
    Int plain = plain_index(index, size), to = undoes ? plain : index, from = undoes ? index : plain;
    out[to / BYTES].bytes[to % BYTES] = in[from / BYTES].bytes[from % BYTES];
  }
  *low.content = out[0], *high.content = out[1];
}

void start_appending() { appended_bytes = 0; }

void squeeze(Vector out, Vector in, const Predicate& mask) {
  Int size = size_of(in.type);
  in.use(mask.extent(size));
  Register result{};
  squeezed_bytes = 0;
  for (Int byte = 0; byte < BYTES; byte += size)
    if (mask[byte]) {
      std::memcpy(result.bytes + squeezed_bytes, in.content->bytes + byte, size);
      squeezed_bytes += size;
    }
  *out.content = result;
}

void append_squeezed(Vector in, const void* to) {
  store_first(in, bytes_at(to, appended_bytes), squeezed_bytes);
  appended_bytes += squeezed_bytes;
}

}  // namespace emulator::simd
