// Vector instructions that move elements without changing them: broadcasts, gathers, sorts and transposes.
#include <cstring>
#include <iterator>
#include <limits>
#include <vector>

#include "lanes.h"
#include "pipes.h"

namespace emulator {
namespace {

// What the sorting instructions work on.
struct Scored {
  uint32_t score, index;
};
constexpr Int RUN = 32;  // the elements that one repeat sorts

// Descending, by the bit pattern of an fp32 score, so that NaN has a place too.
bool comes_before(Scored first, Scored second) {
  auto rank = [](uint32_t bits) { return bits >> 31 ? ~bits : bits | 1u << 31; };
  return rank(first.score) > rank(second.score);
}

// For instructions that ignore the mask.
void check_repeats(Int repeats) {
  require_at_most("repeat count", repeats, MAX_REPEATS);
  statistics.empty_vector_instructions += repeats == 0;
}

// The headers give some of these addresses as offsets into UB.
char* block_address(int first_register, int block) {
  uint64_t address = registers.block_addresses[first_register + block / 8][block % 8];
  return reinterpret_cast<char*>(address < ub_capacity() ? UB_BASE + address : address);
}

}  // namespace

// Each repeat takes 8 elements, and fills a block with each.
void broadcast_to_blocks(Operand out, const void* in, Int repeats) {
  issue(Pipe::V, "vbrcb");
  require_aligned(out.address);
  require_aligned(in);
  check_repeats(repeats);
  require_at_most("repeat stride", out.repeat_stride, 4095);
  Int size = size_of(out.type);
  announce(Access::READ, {in, repeats * 8 * size});
  for (Int block = 0; block < 8; block++)
    announce(Access::WRITE,
             {bytes_at(out.address, block * out.block_stride * BLOCK), BLOCK, repeats, out.repeat_stride * BLOCK});
  with_type(plain_bits(size), [&](auto element) {
    using Element = decltype(element);
    for (Int repeat = 0; repeat < repeats; repeat++) {
      Element elements[8];
      std::memcpy(elements, bytes_at(in, repeat * sizeof elements), sizeof elements);
      for (Int block = 0; block < 8; block++) {
        char* to = bytes_at(out.address, (repeat * out.repeat_stride + block * out.block_stride) * BLOCK);
        std::fill_n(reinterpret_cast<Element*>(to), BLOCK / sizeof element, elements[block]);
      }
    }
  });
}

void gather(Operand out, const void* byte_offsets, uint32_t base, Int repeats) {
  issue(Pipe::V, "vgather");
  require_aligned(out.address);
  require_aligned(byte_offsets);
  Int size = size_of(out.type);
  Lanes lanes(size, repeats);
  lanes.announce(Access::WRITE, out);
  const char* table = reinterpret_cast<const char*>(uint64_t(base));
  lanes.for_each([&](Int repeat, Int extent) {
    const uint32_t* offsets = static_cast<const uint32_t*>(byte_offsets) + repeat * lanes.width();
    announce(Access::READ, {offsets, extent * 4});
    Int least = std::numeric_limits<Int>::max(), most = 0;
    for (Int lane = 0; lane < extent; lane++)
      if (lanes.is_active(lane)) least = std::min<Int>(least, offsets[lane]), most = std::max<Int>(most, offsets[lane]);
    if (most > ub_capacity()) end_task(kind::READ_OUT_OF_BOUNDS, "vgather reads outside UB");
    announce(Access::READ, {table + least, most - least + size});
    char* to = bytes_at(out.address, repeat * out.repeat_stride * BLOCK);
    for (Int lane = 0; lane < extent; lane++)
      if (lanes.is_active(lane)) std::memmove(to + lane * size, table + offsets[lane], size);
  });
}

// Packs every second element (patterns 1 and 2), every fourth (3 to 6) or all (7). The mask counts those of a repeat.
void keep_pattern(const void* out, Operand in, int pattern, Int repeats) {
  issue(Pipe::V, "vreducev2");
  require_aligned(out);
  require_aligned(in.address);
  if (!registers.mask_counts || pattern < 1 || in.block_stride != 1) form_not_emulated("with this mask or pattern");
  Int step = pattern == 7 ? 1 : pattern < 3 ? 2 : 4, first = pattern == 7 ? 0 : pattern < 3 ? pattern - 1 : pattern - 3;
  Int size = size_of(in.type), elements = static_cast<uint32_t>(registers.mask[0]);
  Int kept = ceil_div(elements - first, step);
  statistics.empty_vector_instructions += !repeats || !kept;
  announce(Access::READ, {in.address, elements * size, repeats, in.repeat_stride * BLOCK});
  announce(Access::WRITE, {out, repeats * kept * size});
  for (Int repeat = 0; repeat < repeats; repeat++)
    for (Int index = 0; index < kept; index++)
      std::memmove(bytes_at(out, (repeat * kept + index) * size),
                   bytes_at(in.address, repeat * in.repeat_stride * BLOCK + (first + index * step) * size), size);
}

void sort_runs(const void* out, const void* scores, const void* indices, Int repeats) {
  if (is_950) barrier(Pipe::V);  // like a vector function, it follows all earlier vector work
  issue(Pipe::V, "vbitsort");
  for (const void* address : {out, scores, indices}) require_aligned(address);
  check_repeats(repeats);
  announce(Access::READ, {scores, repeats * RUN * 4});
  announce(Access::READ, {indices, repeats * RUN * 4});
  announce(Access::WRITE, {out, repeats * RUN * Int(sizeof(Scored))});
  for (Int first = 0; first < repeats * RUN; first += RUN) {
    Scored run[RUN];
    for (Int at = 0; at < RUN; at++)
      run[at] = {static_cast<const uint32_t*>(scores)[first + at], static_cast<const uint32_t*>(indices)[first + at]};
    std::stable_sort(run, run + RUN, comes_before);
    std::memcpy(bytes_at(out, first * sizeof(Scored)), run, sizeof run);
  }
}

// Merges up to four sorted lists. `lengths` has 16 bits for each. `config` has the repeats, then a bit for each list.
void merge_runs(const void* out, const void* const* lists, uint64_t lengths, uint64_t config) {
  if (is_950) barrier(Pipe::V);
  issue(Pipe::V, "vmrgsort4");
  require_aligned(out);
  if (config >> 12 & 1) form_not_emulated("that stops at an exhausted list");
  Int repeats = config & 0xff, list_count = __builtin_popcount(config >> 8 & 0xf), total = 0;
  auto length_of = [&](Int list) -> Int { return lengths >> 16 * list & 0xffff; };
  for (Int list = 0; list < list_count; list++) total += length_of(list);
  statistics.empty_vector_instructions += !repeats || !total;
  Int stride = total * sizeof(Scored);
  announce(Access::WRITE, {out, repeats * stride});
  for (Int repeat = 0; repeat < repeats; repeat++) {
    std::vector<Scored> merged;
    for (Int list = 0; list < list_count; list++) {
      require_aligned(lists[list], sizeof(Scored));
      const Scored* first = reinterpret_cast<Scored*>(bytes_at(lists[list], repeat * stride));
      const Scored* last = first + length_of(list);
      announce(Access::READ, {first, length_of(list) * Int(sizeof(Scored))});
      if (!std::is_sorted(first, last, comes_before)) report(kind::SUSPECT, "vmrgsort4 gets an unsorted list");
      std::vector<Scored> longer;
      std::merge(merged.begin(), merged.end(), first, last, std::back_inserter(longer), comes_before);
      merged = std::move(longer);
    }
    std::copy(merged.begin(), merged.end(), reinterpret_cast<Scored*>(bytes_at(out, repeat * stride)));
  }
}

// Transposes 16 blocks of 32-bit elements, whose addresses are in two registers each.
void transpose_blocks(int out_register, int in_register, Int repeats, Int out_stride, Int in_stride) {
  issue(Pipe::V, "vnchwconv");
  check_repeats(repeats);
  Int first = repeats == 1;  // the chip adds the strides even to a single repeat
  for (int block = 0; block < 16; block++) {
    char *from = block_address(in_register, block), *to = block_address(out_register, block);
    require_aligned(from);
    // The headers leave the address 0 for the rows past a tile's last, which become padding.
    bool is_padding = block && from == reinterpret_cast<char*>(UB_BASE);
    if (!is_padding) announce(Access::READ, {from + first * in_stride * BLOCK, BLOCK, repeats, in_stride * BLOCK});
    announce(Access::WRITE, {to + first * out_stride * BLOCK, BLOCK, repeats, out_stride * BLOCK});
  }
  for (Int repeat = first; repeat < first + repeats; repeat++) {
    uint32_t rows[16][8];
    for (int block = 0; block < 16; block++)
      std::memcpy(rows[block], block_address(in_register, block) + repeat * in_stride * BLOCK, BLOCK);
    for (int block = 0; block < 16; block++) {
      auto* to = reinterpret_cast<uint32_t*>(block_address(out_register, block) + repeat * out_stride * BLOCK);
      for (int row = 0; row < 8; row++) to[row] = rows[block % 2 * 8 + row][block / 2];
    }
  }
}

}  // namespace emulator
