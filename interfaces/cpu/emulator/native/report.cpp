#include "report.h"

#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <map>

namespace emulator {

int line;
Statistics statistics;
const char* instruction = "";

namespace {
Reporter reporter;
const void* reporting_leaf;
std::map<std::pair<const void*, std::string>, Int> reported;  // the greatest excess so far
}  // namespace

void start_reporting(Reporter to) {
  reporter = to;
  reported.clear();
  statistics = {};
}

void report_for_leaf(const void* leaf) {
  reporting_leaf = leaf;
  line = 0;
}

void report(const char* kind, const std::string& message, Int excess) {
  auto [entry, is_new] = reported.try_emplace({reporting_leaf, message}, excess);
  if (!is_new && excess <= entry->second) return;
  entry->second = excess;
  reporter(kind, line, message.c_str(), excess);
}

void end_task(const char* kind, const std::string& message, Int excess) {
  report(kind, message, excess);
  throw TaskEnded();
}

void failed_assert(const char* file, const char* condition) {
  const char* slash = std::strrchr(file, '/');
  report(kind::HEADER_ASSERT, std::string(slash ? slash + 1 : file) + ": " + condition);
}

void not_emulated(const char* what) { end_task(kind::NOT_EMULATED, what); }

void form_not_emulated(const char* form) { end_task(kind::NOT_EMULATED, text("%s %s", instruction, form)); }

void require_aligned(const void* address, Int bytes) {
  if (reinterpret_cast<uint64_t>(address) & (bytes - 1))
    end_task(kind::FAULT, text("%s gets an address that is not aligned to %ld bytes", instruction, bytes));
}

void require_at_most(const char* field, Int value, Int most) {
  if (value < 0 || value > most)
    end_task(kind::FAULT, text("%s takes a %s from 0 to %ld, got %ld", instruction, field, most, value));
}

bool report_if_empty(bool is_empty) {
  if (is_empty) report(kind::EMPTY_INSTRUCTION, text("%s has a size of 0", instruction));
  return is_empty;
}

std::string text(const char* format, ...) {
  char buffer[512];
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(buffer, sizeof buffer, format, arguments);
  va_end(arguments);
  return buffer;
}

}  // namespace emulator
