// Findings and statistics, on their way to Python.
#pragma once
#include <string>

#include "core.h"

namespace emulator {

// The values of findings.Kind.
namespace kind {
constexpr char FLAG_COLLISION[] = "flag collision", RACE[] = "race", READ_OUT_OF_BOUNDS[] = "read out of bounds",
               WRITE_OUT_OF_BOUNDS[] = "write out of bounds", HEADER_ASSERT[] = "failed header assert",
               FAULT[] = "fault", EMPTY_INSTRUCTION[] = "empty instruction", SUSPECT[] = "suspect",
               NOT_EMULATED[] = "not emulated";
}

// core.py mirrors both.
using Reporter = void (*)(const char* kind, int line, const char* message, Int excess);
struct Statistics {
  Int empty_copies, empty_vector_instructions;
};

struct TaskEnded {};  // thrown where the chip could not go on

extern Statistics statistics;
extern const char* instruction;  // the name of the one being run

void start_reporting(Reporter reporter);
void report_for_leaf(const void* leaf);

// Passes each message on once for each leaf, and again only with a greater excess.
void report(const char* kind, const std::string& message, Int excess = 0);
[[noreturn]] void end_task(const char* kind, const std::string& message, Int excess = 0);
[[noreturn]] void form_not_emulated(const char* form);

void require_aligned(const void* address, Int bytes = BLOCK);
void require_at_most(const char* field, Int value, Int most);
// For the instructions that do nothing at size 0, but that the chip's guide then calls errors. Returns `is_empty`.
bool report_if_empty(bool is_empty);

[[gnu::format(printf, 1, 2)]] std::string text(const char* format, ...);

}  // namespace emulator
