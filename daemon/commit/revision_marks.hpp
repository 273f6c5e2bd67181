#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

namespace tensord::daemon {

// What makes revisions rise across full stops. A daemon that starts empty counts on from the time of day in
// microseconds, which no earlier count can have overtaken. Since the clock may be wrong, it also leaves marks above all
// revisions that it has given, and the next one starts no lower than those.
//
// A mark is a file of one line: "tensord revisions", the format, which is 1, and the number in 16 digits. Later formats
// only add to the end of that. One is beside the socket, which is all that a container keeps, and one in the state
// folder, which outlasts a logout and a reboot. Daemons may share a mark, so it is only ever raised.
class RevisionMarks {
 public:
  // Unless `trust_systemd`, STATE_DIRECTORY is meant for the program that started this one.
  RevisionMarks(const std::string& socket, bool trust_systemd);

  // No revision so far is above this. It leaves room for centuries below 2^53, up to which JSON's numbers are exact.
  [[nodiscard]] std::uint64_t floor() const;
  // For the last revision that this daemon has not given itself.
  void begin_at(std::uint64_t revision) { covered_ = revision; }
  // Call it before anyone can learn of the revision. If it returns true it has raised the marks, which is rare.
  bool cover(std::uint64_t revision);
  // Writes them again, in case they have been deleted.
  void restore() const;
  // Waits for the disk, on any thread.
  void flush() const;

 private:
  // Either may be empty.
  std::filesystem::path beside_socket_;
  std::filesystem::path in_state_folder_;
  std::uint64_t covered_ = 0;
};

}  // namespace tensord::daemon
