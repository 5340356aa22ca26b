#include "memory.h"

#include <sys/mman.h>

#include <cstring>

#include "pipes.h"
#include "report.h"

namespace emulator {
namespace {

constexpr int BUFFERS = 7;
constexpr Int RESERVED_UB = 8 << 10;  // a 950 has this much behind what a kernel may use

Int dirty[BUFFERS];  // how much of each buffer may hold something other than poison
Int global_start, global_end;
std::vector<Tensor> allowed;
Output* outputs;
Int output_count;

Int capacity(int buffer) {
  const Int capacities[BUFFERS] = {ub_capacity(), 512 << 10, 64 << 10, 64 << 10, (is_950 ? 256 : 128) << 10,
                                   4 << 10,       4 << 10};
  return capacities[buffer];
}

char* buffer_start(int buffer) { return reinterpret_cast<char*>(UB_BASE + buffer * BUFFER_SPACING); }

// An address a little outside a buffer counts as that buffer's, so that the finding can name it.
Space space_of(Int address) {
  uint64_t buffer = (address - UB_BASE + BUFFER_SPACING / 2) / BUFFER_SPACING;
  return buffer < BUFFERS ? Space(buffer) : Space::GLOBAL;
}

const char* out_of_bounds(Access access) {
  return access == Access::READ ? kind::READ_OUT_OF_BOUNDS : kind::WRITE_OUT_OF_BOUNDS;
}

void check_buffer(int buffer, Access access, const Footprint& footprint, Int slack = 0) {
  Int base = reinterpret_cast<Int>(buffer_start(buffer)), end = footprint.end() - base;
  if (footprint.start < base || end > capacity(buffer) + slack)
    end_task(out_of_bounds(access), text("%s %s outside %s", instruction, verb(access), SPACE_NAMES[buffer]),
             std::max<Int>(end - capacity(buffer), 0));
  if (access == Access::WRITE) dirty[buffer] = std::max(dirty[buffer], end);
}

// Of the task's tensors that start at or before the address, the one that reaches furthest.
const Tensor* owner_of(Int address) {
  const Tensor* owner = nullptr;
  for (const Tensor& tensor : allowed)
    if (tensor.address <= address && (!owner || tensor.address + tensor.size > owner->address + owner->size))
      owner = &tensor;
  return owner;
}

// Returns where the tensor ends.
Int check_global(Access access, const Footprint& footprint, bool may_overrun) {
  const Tensor* tensor = owner_of(footprint.start);
  if (!tensor || footprint.end() > global_end)
    end_task(out_of_bounds(access), text("%s %s memory in none of the task's tensors", instruction, verb(access)));
  Int excess = footprint.end() - tensor->address - (access == Access::READ ? tensor->readable : tensor->size);
  if (excess > 0 && (tensor->name || !may_overrun)) {
    std::string message = text("%s %s past the end of %s", instruction, verb(access),
                               tensor->name ? tensor->name : "a tensor in the workspace");
    if (!may_overrun) end_task(out_of_bounds(access), message, excess);
    report(out_of_bounds(access), message, excess);
  }
  return tensor->address + tensor->size;
}

void note_written_columns(const Footprint& footprint) {
  for (Output* output = outputs; output != outputs + output_count; output++) {
    if (!footprint.touches(output->address, output->address + output->size)) continue;
    Int first = (footprint.start - output->address) % output->row_length, end = first + footprint.length;
    if (footprint.count > 1 && footprint.stride % output->row_length) end += footprint.end() - footprint.start;
    if (first < 0 || end > output->row_length) first = 0, end = output->row_length;
    output->first_written = std::min(output->first_written, first);
    output->end_written = std::max(output->end_written, end);
  }
}

// Returns the address up to which memory is real.
Int check(Access access, Footprint footprint, bool may_overrun) {
  if (footprint.is_empty()) return footprint.start;
  if (footprint.count > 1 && footprint.stride < 0)
    end_task(kind::FAULT, text("%s gets a negative stride", instruction));
  Space space = space_of(footprint.start);
  Int end = footprint.end();
  if (space != Space::GLOBAL) {
    check_buffer(int(space), access, footprint);
  } else {
    end = std::min(end, check_global(access, footprint, may_overrun));
    if (access == Access::WRITE) note_written_columns(footprint);
    // What lies behind the tensor reads as poison, so no write can race with that part.
    if (end <= footprint.start) return end;
    if (footprint.stride)
      footprint.count = std::min(footprint.count, (end - footprint.start - 1) / footprint.stride + 1);
  }
  check_order(space, access, footprint);
  return end;
}

// Generated code is compiled to call this before each of its own loads and stores, most of which are of its stack.
void scalar_access(Access access, const void* pointer, Int size) {
  Int address = reinterpret_cast<Int>(pointer);
  if (space_of(address) == Space::GLOBAL && (address < global_start || address >= global_end)) return;
  issue(Pipe::S, "a scalar instruction");
  announce(access, {pointer, size});
}

}  // namespace

bool map_buffers() {
  for (int buffer = 0; buffer < BUFFERS; buffer++) {
    // Without MAP_FIXED the address is a wish, which the kernel grants if it is free.
    void* wanted = buffer_start(buffer);
    if (mmap(wanted, capacity(buffer) + RESERVED_UB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) !=
        wanted)
      return false;
    dirty[buffer] = capacity(buffer);
  }
  return true;
}

void start_launch(Int memory_start, Int memory_end, Output* watched, Int count) {
  global_start = memory_start;
  global_end = memory_end;
  outputs = watched;
  output_count = count;
}

void start_task(std::vector<Tensor> tensors) {
  allowed = std::move(tensors);
  for (int buffer = 0; buffer < BUFFERS; buffer++) std::memset(buffer_start(buffer), POISON, dirty[buffer]);
  std::fill_n(dirty, BUFFERS, 0);
}

void announce(Access access, const Footprint& footprint) { check(access, footprint, false); }

void announce_unused(const Footprint& footprint) {
  if (!footprint.is_empty())
    check_buffer(int(space_of(footprint.start)), Access::READ, footprint, is_950 * RESERVED_UB);
}

Source::Source(const Footprint& footprint, bool may_overrun) : end_(check(Access::READ, footprint, may_overrun)) {}

void Source::copy(char* to, const char* from, Int length) const {
  Int real = std::clamp<Int>(end_ - reinterpret_cast<Int>(from), 0, length);
  std::memmove(to, from, real);
  if (real < length) std::memset(to + real, POISON, length - real);
}

// The hooks of clang's -fsanitize-coverage=trace-loads,trace-stores.
#define SCALAR_HOOKS(size)                                                                                        \
  extern "C" void __sanitizer_cov_load##size(const void* address) { scalar_access(Access::READ, address, size); } \
  extern "C" void __sanitizer_cov_store##size(const void* address) { scalar_access(Access::WRITE, address, size); }
SCALAR_HOOKS(1)
SCALAR_HOOKS(2)
SCALAR_HOOKS(4)
SCALAR_HOOKS(8)
SCALAR_HOOKS(16)

}  // namespace emulator
