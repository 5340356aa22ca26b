#include "pipes.h"

#include <array>
#include <deque>
#include <map>
#include <tuple>
#include <vector>

#include "report.h"

namespace emulator {
namespace {

constexpr int PIPES = 8;
constexpr int SCALAR = int(Pipe::S), VECTOR = int(Pipe::V);
constexpr const char* PIPE_NAMES[PIPES] = {"S", "V", "M", "MTE1", "MTE2", "MTE3", "ALL", "FIX"};

// A vector clock: a number of instructions for each pipe.
using Clock = std::array<uint32_t, PIPES>;
using Flag = std::tuple<Pipe, Pipe, int>;

struct Record {
  uint32_t time;
  Footprint footprint;
};

Clock issued;
Clock finished[PIPES];  // what each pipe knows to be complete when it starts its next instruction
int current_pipe;
std::map<Flag, std::deque<Clock>> flags;
std::vector<Record> history[SPACES][2][PIPES];  // by space, access and pipe, oldest first

void learn(Clock& clock, const Clock& from) {
  for (int pipe = 0; pipe < PIPES; pipe++) clock[pipe] = std::max(clock[pipe], from[pipe]);
}

std::string describe(const Flag& flag) {
  auto [from, to, id] = flag;
  return text("flag %d from %s to %s", id, PIPE_NAMES[int(from)], PIPE_NAMES[int(to)]);
}

// Whether an access by `pipe` that may still be under way shares memory with this one.
bool collides(Space space, Access earlier, int pipe, const Footprint& footprint) {
  const std::vector<Record>& records = history[int(space)][int(earlier)][pipe];
  Int granule = space == Space::GLOBAL ? 1 : BLOCK;
  for (auto record = records.rbegin(); record != records.rend(); ++record) {
    if (record->time <= finished[current_pipe][pipe]) break;
    bool is_this_instruction = pipe == current_pipe && record->time == issued[pipe];
    if (!is_this_instruction && footprint.overlaps(record->footprint, granule)) return true;
  }
  return false;
}

void report_race(Space space, Access access, Access earlier, int pipe) {
  report(kind::RACE, text("%s on %s %s %s that %s may still be %s", instruction, PIPE_NAMES[current_pipe], verb(access),
                          SPACE_NAMES[int(space)], PIPE_NAMES[pipe], earlier == Access::READ ? "reading" : "writing"));
}

}  // namespace

void reset_pipes() {
  issued = {};
  for (Clock& clock : finished) clock = {};
  flags.clear();
  for (auto& space : history)
    for (auto& access : space)
      for (auto& records : access) records.clear();
}

void report_flags_left_set() {
  for (const auto& [flag, pending] : flags)
    if (!pending.empty()) report(kind::SUSPECT, describe(flag) + " is left set");
}

void issue(Pipe pipe, const char* name) {
  instruction = name;
  current_pipe = int(pipe);
  issued[current_pipe]++;
  // The scalar pipe issues every instruction, which therefore follows all that the scalar pipe has waited for.
  learn(finished[current_pipe], finished[SCALAR]);
}

void check_order(Space space, Access access, const Footprint& footprint) {
  for (int pipe = 0; pipe < PIPES; pipe++) {
    bool is_other = pipe != current_pipe;
    // A pipe keeps its own order, except that a vector instruction can start before the last one's result is stored.
    bool needs_barrier = pipe == VECTOR && access == Access::READ;
    if ((is_other || needs_barrier) && collides(space, Access::WRITE, pipe, footprint))
      report_race(space, access, Access::WRITE, pipe);
    if (is_other && access == Access::WRITE && collides(space, Access::READ, pipe, footprint))
      report_race(space, access, Access::READ, pipe);
  }
  // A scalar load has its value before the next instruction is issued.
  if (current_pipe != SCALAR || access == Access::WRITE)
    history[int(space)][int(access)][current_pipe].push_back({issued[current_pipe], footprint});
}

// A flag carries what one pipe has finished to another.
void set_flag(Pipe from, Pipe to, int id) {
  std::deque<Clock>& pending = flags[{from, to, id}];
  if (!pending.empty()) report(kind::FLAG_COLLISION, describe({from, to, id}) + " is set while it is still set");
  Clock clock = finished[int(from)];
  learn(clock, finished[SCALAR]);
  clock[int(from)] = issued[int(from)];
  pending.push_back(clock);
}

void wait_flag(Pipe from, Pipe to, int id) {
  std::deque<Clock>& pending = flags[{from, to, id}];
  if (pending.empty()) end_task(kind::FAULT, "deadlock: " + describe({from, to, id}) + " was never set");
  learn(finished[int(to)], pending.front());
  pending.pop_front();
}

void barrier(Pipe pipe) {
  if (pipe == Pipe::ALL)
    for (Clock& clock : finished) clock = issued;
  else
    finished[int(pipe)][int(pipe)] = issued[int(pipe)];
}

}  // namespace emulator
