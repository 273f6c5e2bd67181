#include "cli/processes.hpp"

#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "base/fail.hpp"

namespace tensord::cli {
namespace {

// Empty if it has ended, or is hidden.
std::vector<std::string> command_line_of(pid_t pid) {
  constexpr std::size_t kMostWords = 64;
  std::ifstream file(cat("/proc/", pid, "/cmdline"));
  std::vector<std::string> words;
  for (std::string word; words.size() < kMostWords && std::getline(file, word, '\0');) words.push_back(word);
  return words;
}

pid_t parent_of(pid_t pid) {
  std::ifstream file(cat("/proc/", pid, "/status"));
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with("PPid:")) return std::stoi(line.substr(line.find(':') + 1));
  }
  return 0;
}

std::string last_part_of(std::string path) {
  while (path.size() > 1 && path.ends_with('/')) path.pop_back();
  return path.substr(path.rfind('/') + 1);
}

// What follows Python's own options.
struct PythonProgram {
  char option = 0;  // 'c' for code, 'm' for a module, and 0 for a file.
  std::string text;
};

PythonProgram program_in(const std::vector<std::string>& words) {
  if (words.empty() || !last_part_of(words.front()).starts_with("python")) return {};
  const auto word_at = [&](std::size_t index) { return index < words.size() ? words[index] : ""; };
  for (std::size_t index = 1; index < words.size(); ++index) {
    const std::string& word = words[index];
    if (word == "-") return {};
    if (word == "--") return {0, word_at(index + 1)};
    if (!word.starts_with('-')) return {0, word};
    if (word == "--check-hash-based-pycs") ++index;
    // Letters can be joined, and one that takes a value takes the rest of the word, or else the next.
    const std::size_t letter = word.starts_with("--") ? std::string::npos : word.find_first_of("cmWX");
    if (letter == std::string::npos) continue;
    const std::string value = letter + 1 < word.size() ? word.substr(letter + 1) : word_at(++index);
    if (word[letter] == 'c' || word[letter] == 'm') return {word[letter], value};
  }
  return {};
}

std::string script_in_proc(pid_t pid) {
  constexpr int kMostGenerations = 8;
  for (int generation = 0; generation < kMostGenerations && pid != 0; ++generation, pid = parent_of(pid)) {
    const auto [option, text] = program_in(command_line_of(pid));
    if (option != 'c') return last_part_of(text);
    // That is how multiprocessing starts a worker, which runs its parent's script.
    if (text.find("from multiprocessing.") == std::string::npos) break;
  }
  return "";
}

}  // namespace

bool shares_our_pids(const Client& client) {
  const Client second = connect({.socket = client.status().socket});
  return std::ranges::count(client.clients(), ::getpid(), &ClientInfo::pid) != 0;
}

Clients ProcessFinder::group(std::vector<ClientInfo> records) {
  std::vector<ProcessInfo> processes;
  std::map<std::pair<std::int32_t, std::uint32_t>, std::size_t> places;
  for (const ClientInfo& record : records) {
    // Without a pid, nothing shows which clients belong together.
    const std::size_t place = record.pid == 0
                                  ? processes.size()
                                  : places.emplace(std::pair(record.pid, record.uid), processes.size()).first->second;
    if (place == processes.size())
      processes.push_back({.pid = record.pid, .uid = record.uid, .command = record.command});
    ProcessInfo& process = processes[place];
    ++process.clients;
    process.buffers += record.buffers;
    process.held_bytes += record.held_bytes;
    process.cached_bytes += record.cached_bytes;
    process.age = std::max(process.age, record.age);
  }
  for (ProcessInfo& process : processes) {
    if (std::string script = script_of(process.pid); !script.empty()) process.command = std::move(script);
  }
  return {std::move(records), std::move(processes)};
}

std::string ProcessFinder::script_of(std::int32_t pid) {
  std::string script = script_in_proc(pid);
  if (script.empty()) return script;
  if (!shares_pids_) shares_pids_ = shares_our_pids(client_);
  if (!*shares_pids_) script.clear();
  return script;
}

}  // namespace tensord::cli
