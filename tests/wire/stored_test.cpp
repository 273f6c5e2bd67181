// Messages as a release wrote them must mean the same to every later version.
//
// A file in stored/ has, for each message, a line "= TYPE HEX" and then what protoc made of those bytes. To write that
// of a version that is not released yet, run this program with TENSORD_TEST_STORE_WIRE=FILE.

#include <gtest/gtest.h>

#include <sstream>

#include "base/version.hpp"
#include "support/process.hpp"
#include "support/temp_dir.hpp"
#include "wire/codec.hpp"
#include "wire/filler.hpp"

namespace tensord::wire {
namespace {

std::string to_hex(std::string_view bytes) {
  std::string hex;
  for (const unsigned char byte : bytes) hex += {"0123456789abcdef"[byte / 16], "0123456789abcdef"[byte % 16]};
  return hex;
}

std::string from_hex(const std::string& hex) {
  std::string bytes;
  for (std::size_t at = 0; at < hex.size(); at += 2)
    bytes += static_cast<char>(std::stoi(hex.substr(at, 2), nullptr, 16));
  return bytes;
}

std::string describe(const std::string& type, const std::string& bytes) {
  const test::TempDir folder;
  const test::Outcome decoded =
      test::run({"/bin/sh", "-c", R"("$0" --proto_path="$1" --decode="$2" tensord.proto <"$3")", PROTOC, PROTO_DIR,
                 "tensord.v1." + type, folder.write("message", bytes)});
  return cat("= ", type, " ", to_hex(bytes), "\n", decoded.out, decoded.err);
}

template <class Message>
std::string through_codec(const std::string& bytes) {
  Message message;
  return decode(bytes, message) ? encode(message) : "refused";
}

std::string every_message() {
  std::uint64_t count = 0;
  const Filler any{&count};
  std::string text = describe("Index", encode(fill<Index>(any)));
  text += describe("Annotations", encode(fill<Annotations>(any)));
  for (const Call& call : filled_choices(Call(), any))
    text += describe("Request", encode(Request{any, any, any, call}));
  for (const Result& result : filled_choices(Result(), any))
    text += describe("Reply", encode(Reply{any, any, any, result}));
  return text;
}

TEST(StoredMessages, MeanWhatTheyDidAndSurviveTheCodec) {
  if (const char* path = std::getenv("TENSORD_TEST_STORE_WIRE")) std::ofstream(path) << every_message();
  const std::map<std::string, std::string (*)(const std::string&)> codecs{{"Request", through_codec<Request>},
                                                                          {"Reply", through_codec<Reply>},
                                                                          {"Index", through_codec<Index>},
                                                                          {"Annotations", through_codec<Annotations>}};
  std::size_t messages = 0;
  for (const auto& file : std::filesystem::directory_iterator(STORED_DIR)) {
    const std::string stored = test::read_file(file.path());
    std::istringstream lines(stored);
    std::string today;
    for (std::string mark, type, hex, line; std::getline(lines, line);) {
      if (!(std::istringstream(line) >> mark >> type >> hex) || mark != "=") continue;
      today += describe(type, from_hex(hex));
      EXPECT_EQ(to_hex(codecs.at(type)(from_hex(hex))), hex) << type;
      ++messages;
    }
    EXPECT_EQ(today, stored) << file.path();
  }
  EXPECT_GE(messages, 50);
}

TEST(StoredMessages, OfThisVersionHaveEveryField) {
  const std::string version = release_version();
  const std::string path = cat(STORED_DIR "/", version.substr(0, version.rfind('.')), ".txt");
  EXPECT_TRUE(std::filesystem::exists(path) && test::read_file(path) == every_message())
      << "if " << version << " is released, raise the version; then write " << path << " with TENSORD_TEST_STORE_WIRE";
}

}  // namespace
}  // namespace tensord::wire
