#include "cli/arguments.hpp"
#include "cli/output.hpp"
#include "cli/screen.hpp"
#include "cli/top.hpp"
#include "cli/verbs.hpp"

namespace tensord::cli {
namespace {

constexpr int kSuccess = 0;
constexpr int kFailure = 1;
constexpr int kWrongUsage = 2;

int run(std::vector<std::string> words) {
  const auto request = parse_arguments(std::move(words));
  if (const auto* notice = std::get_if<Notice>(&request)) {
    print(notice->text);
    return kSuccess;
  }
  const auto& arguments = std::get<Arguments>(request);
  if (arguments.verb == Verb::top && !arguments.json && Screen::available()) {
    show_live(arguments);
    return kSuccess;
  }
  const auto [report, failures] = perform(arguments);
  for (const std::string& failure : failures) print_error(failure);
  if (report) print(arguments.json ? to_json(*report) : to_text(*report));
  return failures.empty() ? kSuccess : kFailure;
}

}  // namespace
}  // namespace tensord::cli

int main(int argc, char** argv) {
  using namespace tensord::cli;
  prepare_output();
  try {
    return run({argv + 1, argv + argc});
  } catch (const UsageError& error) {
    print_error(error.what());
    return kWrongUsage;
  } catch (const std::exception& error) {
    print_error(error.what());
    return kFailure;
  }
}
