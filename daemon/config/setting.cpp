#include "daemon/config/setting.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <numeric>

#include "base/fail.hpp"
#include "base/quantities.hpp"
#include "base/text.hpp"
#include "daemon/config/principals.hpp"

namespace tensord::daemon {
namespace {

// "a, b or c".
std::string either(Words words) {
  std::string text(words.front());
  for (std::size_t i = 1; i < words.size(); ++i) text += cat(i + 1 < words.size() ? ", " : " or ", words[i]);
  return text;
}

// Capitals in `typed` count as small letters.
std::size_t edit_distance(std::string_view typed, std::string_view known) {
  std::vector<std::size_t> row(known.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : typed) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i < row.size(); ++i) {
      const std::size_t replaced =
          diagonal + (std::tolower(static_cast<unsigned char>(letter)) == known[i - 1] ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({replaced, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

bool is_among(std::string_view word, Words words) { return std::find(words.begin(), words.end(), word) != words.end(); }

std::string suggestion(std::string_view typed, Words known) {
  const auto distance = [&](std::string_view word) { return edit_distance(typed, word); };
  const std::string_view nearest = std::ranges::min(known, {}, distance);
  if (distance(nearest) <= std::max<std::size_t>(2, nearest.size() / 3)) return cat("did you mean '", nearest, "'?");
  return "use " + either(known);
}

toml::table parse_toml(const std::string& file, std::string_view text) {
  try {
    return toml::parse(text);
  } catch (const toml::parse_error& error) {
    const auto number = error.source().begin.line;
    for (auto skipped = number; skipped > 1; --skipped) text.remove_prefix(text.find('\n') + 1);
    const std::string_view line = text.substr(0, text.find('\n'));
    const char* cure = line.find("\u00a0") != std::string_view::npos
                           ? "replace its no-break spaces with plain ones"
                           : R"(write each key once, with text in straight quotes: capacity = "8GiB")";
    fail(Code::invalid_argument, file, ":", number, ": ", quote(line), " is not valid TOML (",
         printable(error.description()), "); ", cure);
  }
}

template <class Parser>
std::invoke_result_t<Parser, std::string> Setting::parse(std::string_view wanted, Parser parser) const {
  const std::string text = string_or_number(wanted);
  try {
    return parser(text);
  } catch (const Error& error) {
    refuse(error.what(), error.code());
  }
}

void Setting::refuse(std::string_view why, Code code) const {
  fail(code, file_, ":", node_->source().begin.line, ": ", path_, ": ", why);
}

std::vector<Setting> Setting::members() const {
  std::vector<Setting> members;
  for (const auto& [key, node] : *node_->as_table()) {
    members.emplace_back(file_, node, key.str(), cat(path_, path_.empty() ? "" : ".", printable(key.str())));
  }
  std::sort(members.begin(), members.end(), [](const Setting& left, const Setting& right) {
    return left.node_->source().begin < right.node_->source().begin;
  });
  return members;
}

std::vector<Setting> Setting::elements() const {
  if (!node_->is_array()) return {*this};
  std::vector<Setting> elements;
  for (const toml::node& element : *node_->as_array()) elements.emplace_back(file_, element, key_, path_);
  return elements;
}

bool Setting::boolean() const {
  if (!node_->is_boolean()) refuse_type("true or false, without quotes");
  return node_->as_boolean()->get();
}

const std::string& Setting::string(std::string_view wanted) const {
  if (!node_->is_string()) refuse_type(wanted);
  const std::string& text = node_->as_string()->get();
  if (text.find('\0') != std::string::npos) refuse(quote(text) + " has a NUL character; remove it");
  return text;
}

std::string_view Setting::choice(std::initializer_list<std::string_view> choices) const {
  const std::string& text = string(either(choices) + ", in quotes");
  for (const std::string_view known : choices) {
    if (edit_distance(text, known) == 0) return known;
  }
  refuse(cat("unknown value ", quote(text), "; use ", either(choices)));
}

std::uint64_t Setting::size(std::uint64_t whole) const {
  return parse(R"(a size such as "8GiB")", [&](const std::string& text) { return parse_size(text, whole); });
}

std::chrono::nanoseconds Setting::duration() const { return parse(R"(a time such as "30s")", parse_duration); }

std::uint64_t Setting::count() const { return parse("a number such as 1000", parse_count); }

Address Setting::address() const { return parse(R"(an address such as "127.0.0.1:9464")", parse_address); }

broker::Principals Setting::principals() const {
  broker::Principals principals;
  for (const Setting& element : elements()) {
    element.parse(R"(a user name, a uid, "@group" or "*")",
                  [&](const std::string& text) { add_principal(principals, text); });
  }
  return principals;
}

std::string Setting::string_or_number(std::string_view wanted) const {
  if (node_->is_integer()) return cat(node_->as_integer()->get());
  if (!node_->is_floating_point()) return string(wanted);
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.begin(), digits.end(), node_->as_floating_point()->get()).ptr};
}

void Setting::refuse_type(std::string_view wanted) const {
  const char* found = node_->is_string()    ? "a string"
                      : node_->is_number()  ? "a number"
                      : node_->is_boolean() ? "a boolean"
                      : node_->is_array()   ? "a list"
                      : node_->is_table()   ? "a table"
                                            : "a date or time";
  refuse(cat("this is ", found, "; write ", wanted));
}

}  // namespace tensord::daemon
