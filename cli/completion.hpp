#pragma once

#include <string>

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
}

// Scripts that complete a program's verbs and options. They are made from its parser, so they cannot differ from it.
namespace tensord::cli {

std::string bash_completion(const CLI::App& program);
std::string zsh_completion(const CLI::App& program);

}  // namespace tensord::cli
