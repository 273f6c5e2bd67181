#pragma once

#include <toml++/toml.h>

#include <tensord/error.hpp>

#include <chrono>
#include <span>

#include "broker/pool_config.hpp"
#include "daemon/io/address.hpp"

// Reading TOML values, with errors that say where they stand and what to write instead.
namespace tensord::daemon {

using Words = std::span<const std::string_view>;

bool is_among(std::string_view word, Words words);
// The known word that was probably meant, or else all of them.
std::string suggestion(std::string_view typed, Words known);

toml::table parse_toml(const std::string& file, std::string_view text);

// A value in the file. `wanted` says what to write if it has another type.
class Setting {
 public:
  Setting(std::string_view file, const toml::node& node, std::string_view key = {}, std::string path = {})
      : file_(file), node_(&node), key_(key), path_(std::move(path)) {}

  [[nodiscard]] std::string_view key() const { return key_; }
  [[nodiscard]] bool is_table() const { return node_->is_table(); }
  [[noreturn]] void refuse(std::string_view why, Code code = Code::invalid_argument) const;

  // A table's settings, in file order.
  [[nodiscard]] std::vector<Setting> members() const;
  // A list's elements. Any other value stands for a list of one.
  [[nodiscard]] std::vector<Setting> elements() const;

  [[nodiscard]] bool boolean() const;
  [[nodiscard]] const std::string& string(std::string_view wanted) const;
  // The choice that was typed, in either case.
  [[nodiscard]] std::string_view choice(std::initializer_list<std::string_view> choices) const;
  [[nodiscard]] std::uint64_t size(std::uint64_t whole) const;
  [[nodiscard]] std::chrono::nanoseconds duration() const;
  [[nodiscard]] std::uint64_t count() const;
  [[nodiscard]] Address address() const;
  [[nodiscard]] broker::Principals principals() const;
  // Numbers go through the same parsers as strings, so that 1000 and "1000" cannot come to differ.
  [[nodiscard]] std::string string_or_number(std::string_view wanted) const;

 private:
  [[noreturn]] void refuse_type(std::string_view wanted) const;
  template <class Parser>
  std::invoke_result_t<Parser, std::string> parse(std::string_view wanted, Parser parser) const;

  std::string_view file_;
  const toml::node* node_;
  std::string_view key_;
  std::string path_;  // Such as "pool.default.capacity".
};

}  // namespace tensord::daemon
