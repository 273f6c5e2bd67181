#include "base/quantities.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <optional>
#include <string>

#include "base/fail.hpp"
#include "base/sizes.hpp"
#include "base/text.hpp"
#include "base/time.hpp"

namespace tensord {
namespace {

std::string_view trimmed(std::string_view text) {
  // Text that is copied from a web page has no-break spaces.
  constexpr std::array<std::string_view, 4> kSpaces{" ", "\t", "\u00a0", "\u202f"};
  for (std::size_t before = 0; before != text.size();) {
    before = text.size();
    for (const std::string_view space : kSpaces) {
      if (text.starts_with(space)) text.remove_prefix(space.size());
      if (text.ends_with(space)) text.remove_suffix(space.size());
    }
  }
  return text;
}

struct Quantity {
  double number = 0;
  std::string unit;  // In lower case.
};

std::optional<Quantity> split_quantity(std::string_view text) {
  text = trimmed(text);
  Quantity quantity;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), quantity.number);
  if (error != std::errc() || std::isnan(quantity.number)) return std::nullopt;
  for (const char c : trimmed(text.substr(static_cast<std::size_t>(end - text.data())))) {
    quantity.unit += c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  }
  return quantity;
}

std::optional<double> bytes_in(std::string_view unit) {
  if (unit.empty() || unit == "b" || unit == "byte" || unit == "bytes") return 1;
  const std::size_t prefix = std::string_view("kmgtp").find(unit[0]);
  if (prefix == std::string_view::npos) return std::nullopt;
  unit.remove_prefix(1);
  if (unit.empty() || unit == "i" || unit == "ib") return std::pow(1024.0, prefix + 1);
  if (unit == "b") return std::pow(1000.0, prefix + 1);
  return std::nullopt;
}

constexpr double kDay = 86400.0 * kSecond;

std::optional<double> nanoseconds_in(std::string_view unit) {
  struct Unit {
    std::string_view spellings;
    double nanoseconds;
  };
  constexpr std::array kUnits{Unit{"|ns|nsec|", 1},
                              Unit{"|us|usec|\u00b5s|\u03bcs|", 1e3},
                              Unit{"|ms|msec|", 1e6},
                              Unit{"||s|sec|secs|second|seconds|", kSecond},
                              Unit{"|m|min|mins|minute|minutes|", 60 * kSecond},
                              Unit{"|h|hr|hour|hours|", 3600 * kSecond},
                              Unit{"|d|day|days|", kDay}};
  if (unit.find('|') != std::string_view::npos) return std::nullopt;
  for (const auto& [spellings, nanoseconds] : kUnits) {
    if (spellings.find(cat("|", unit, "|")) != std::string_view::npos) return nanoseconds;
  }
  return std::nullopt;
}

[[noreturn]] void refuse(std::string_view text, std::string_view why) {
  fail(Code::invalid_argument, quote(text), " ", why);
}

}  // namespace

std::uint64_t parse_size(std::string_view text, std::uint64_t whole) {
  constexpr std::string_view kCure = R"(write a size such as "8GiB", "1.5GB" or "50%", or a whole number of bytes)";
  const auto quantity = split_quantity(text);
  if (!quantity) refuse(text, cat("is not a size; ", kCure));
  const auto& [number, unit] = *quantity;

  double bytes = 0;
  if (unit == "%") {
    if (number > 100) refuse(text, "is more than the whole; write at most \"100%\"");
    bytes = std::floor(static_cast<double>(whole) * number / 100);
  } else {
    const auto scale = bytes_in(unit);
    if (!scale || (*scale == 1 && number != std::floor(number))) refuse(text, cat("is not a size; ", kCure));
    bytes = std::round(number * *scale);
  }
  if (bytes < 1) refuse(text, cat("is not above zero; ", kCure));
  if (bytes > static_cast<double>(kMaxBytes))
    refuse(text, cat("is too large; write at most ", format_bytes(kMaxBytes)));
  return static_cast<std::uint64_t>(bytes);
}

std::uint64_t parse_count(std::string_view text) {
  constexpr double kLargest = 1e9;
  double count = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), count);
  if (error != std::errc() || end != text.data() + text.size() || !(count >= 1 && count <= kLargest) ||
      count != std::floor(count)) {
    fail(Code::invalid_argument, quote(text), " is not a count; write a whole number from 1 to 1000000000");
  }
  return static_cast<std::uint64_t>(count);
}

std::chrono::nanoseconds parse_duration(std::string_view text) {
  constexpr std::string_view kCure = R"(write a time such as "30s", "100us" or "5min", or a number of seconds)";
  const auto quantity = split_quantity(text);
  const auto scale = quantity ? nanoseconds_in(quantity->unit) : std::nullopt;
  if (!scale) refuse(text, cat("is not a time; ", kCure));
  const double nanoseconds = quantity->number * *scale;
  if (nanoseconds < 0) refuse(text, cat("is negative; ", kCure));
  if (nanoseconds > 365 * kDay) refuse(text, "is too long; write at most \"365d\"");
  return std::chrono::nanoseconds(std::llround(nanoseconds));
}

}  // namespace tensord
