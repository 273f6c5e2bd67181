// Not protobuf: a put makes eight records, and copying each into a message first would cost more than the put can
// spare.

#include "journal/encoding.hpp"

#include <algorithm>
#include <optional>

#include "base/fail.hpp"
#include "journal/fields.hpp"
#include "wire/codec.hpp"

namespace tensord::journal {
namespace {

constexpr std::size_t kLongestNumber = 10;

template <class T>
concept Number = std::is_integral_v<T> || std::is_enum_v<T>;
template <class T>
concept Struct = requires {
  Fields<T>::kCount;
};

// The results that are kept most often, each numbered by its place here. Any other is a protobuf Reply, numbered 0.
using CommonResults = std::tuple<wire::Published, wire::Grant, wire::Grants, wire::Found>;

// It keeps its place to itself until it ends, so that the compiler can keep that in registers.
class Writer {
 public:
  explicit Writer(Bytes& out) : out_(out), at_(out.room().data()), end_(at_ + out.room().size()) {}
  Writer(const Writer&) = delete;
  Writer& operator=(const Writer&) = delete;
  ~Writer() { out_.filled(at_); }

  template <Number T>
  void write(T value) {
    make_room(kLongestNumber);
    auto rest = static_cast<std::uint64_t>(value);
    for (; rest >= 0x80; rest >>= 7) *at_++ = static_cast<char>(rest | 0x80);
    *at_++ = static_cast<char>(rest);
  }

  void write(const std::string& text) {
    write(text.size());
    make_room(text.size());
    at_ = std::copy(text.begin(), text.end(), at_);
  }

  template <class T>
  void write(const std::vector<T>& list) {
    write(list.size());
    for (const T& item : list) write(item);
  }
  template <class T>
  void write(const std::optional<T>& maybe) {
    write(maybe.has_value());
    if (maybe) write(*maybe);
  }
  template <class First, class Second>
  void write(const std::pair<First, Second>& pair) {
    write(pair.first);
    write(pair.second);
  }
  template <Struct T>
  void write(const T& whole) {
    write(Fields<T>::kCount);
    Fields<T>::visit(whole, [&](const char* /*name*/, const auto& field) { write(field); });
  }
  void write(const wire::Result& result) { write_result<0>(result); }

 private:
  void make_room(std::size_t bytes) {
    if (static_cast<std::size_t>(end_ - at_) >= bytes) return;
    const std::span<char> room = out_.grow(at_, bytes);
    at_ = room.data();
    end_ = at_ + room.size();
  }

  template <std::size_t kPlace>
  void write_result(const wire::Result& result) {
    if constexpr (kPlace == std::tuple_size_v<CommonResults>) {
      write(0);
      write(wire::encode(wire::Reply{.result = result}));
    } else if (const auto* common = std::get_if<std::tuple_element_t<kPlace, CommonResults>>(&result)) {
      write(kPlace + 1);
      write(*common);
    } else {
      write_result<kPlace + 1>(result);
    }
  }

  Bytes& out_;
  char* at_;
  char* end_;
};

template <class Record>
[[gnu::flatten]] void write_record(const Record& record, Bytes& out) {
  Writer writer(out);
  writer.write(Kind<Record>::kNumber);
  writer.write(record);
}

[[noreturn]] void fail_malformed() { fail(Code::invalid_argument, "an entry is malformed"); }
[[noreturn]] void fail_newer(const char* what) { fail(Code::unsupported, "it has ", what, " of a later format"); }

class Reader {
 public:
  explicit Reader(std::string_view& bytes) : bytes_(bytes) {}

  std::uint64_t number() {
    std::uint64_t value = 0;
    for (std::size_t at = 0; at < std::min(bytes_.size(), kLongestNumber); ++at) {
      const auto byte = static_cast<std::uint8_t>(bytes_[at]);
      value |= std::uint64_t{byte & 0x7FU} << (7 * at);
      if (byte >= 0x80) continue;
      bytes_.remove_prefix(at + 1);
      return value;
    }
    fail_malformed();
  }

  template <Number T>
  void read(T& value) {
    const std::uint64_t wide = number();
    value = static_cast<T>(wide);
    if (static_cast<std::uint64_t>(value) != wide) fail_malformed();
  }
  void read(std::string& text) {
    const std::size_t size = count();
    text = bytes_.substr(0, size);
    bytes_.remove_prefix(size);
  }
  template <class T>
  void read(std::vector<T>& list) {
    list.resize(count());
    for (T& item : list) read(item);
  }
  template <class T>
  void read(std::optional<T>& maybe) {
    if (number() != 0) read(maybe.emplace());
  }
  template <class First, class Second>
  void read(std::pair<First, Second>& pair) {
    read(pair.first);
    read(pair.second);
  }
  template <Struct T>
  void read(T& whole) {
    std::uint64_t left = number();
    if (left > Fields<T>::kCount) fail_newer("a field");
    Fields<T>::visit(whole, [&](const char* /*name*/, auto& field) {
      if (left == 0) return;
      --left;
      read(field);
    });
  }
  void read(wire::Result& result) {
    if (const std::uint64_t kind = number(); kind != 0) return read_result<0>(kind, result);
    std::string bytes;
    read(bytes);
    wire::Reply reply;
    if (!wire::decode(bytes, reply)) fail_malformed();
    result = std::move(reply.result);
  }
  template <class... Records>
  void read(std::variant<Records...>& record) {
    const std::uint64_t kind = number();
    const bool known = ((kind == Kind<Records>::kNumber && (read(record.template emplace<Records>()), true)) || ...);
    if (!known) fail_newer("a record");
  }

 private:
  // Of things that take a byte at least.
  std::size_t count() {
    const std::uint64_t value = number();
    if (value > bytes_.size()) fail_malformed();
    return value;
  }
  template <std::size_t kPlace>
  void read_result(std::uint64_t kind, wire::Result& result) {
    if constexpr (kPlace == std::tuple_size_v<CommonResults>) {
      fail_newer("a result");
    } else if (kind == kPlace + 1) {
      read(result.emplace<std::tuple_element_t<kPlace, CommonResults>>());
    } else {
      read_result<kPlace + 1>(kind, result);
    }
  }

  std::string_view& bytes_;
};

template <class... Records>
constexpr bool numbers_differ(const std::variant<Records...>* /*record*/) {
  std::array numbers{Kind<Records>::kNumber...};
  std::sort(numbers.begin(), numbers.end());
  return std::adjacent_find(numbers.begin(), numbers.end()) == numbers.end();
}
static_assert(numbers_differ(static_cast<broker::Record*>(nullptr)), "two records in fields.hpp have one number");

}  // namespace

void encode(const broker::Record& record, Bytes& out) {
  std::visit([&](const auto& chosen) { write_record(chosen, out); }, record);
}

void encode(const std::vector<PoolIdentity>& pools, Bytes& out) { Writer(out).write(pools); }

broker::Record decode_record(std::string_view& bytes) {
  broker::Record record;
  Reader(bytes).read(record);
  return record;
}

std::vector<PoolIdentity> decode_pools(std::string_view& bytes) {
  std::vector<PoolIdentity> pools;
  Reader(bytes).read(pools);
  return pools;
}

}  // namespace tensord::journal
