#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "base/sizes.hpp"

// The constants that proto/tensord.proto states.
namespace tensord::wire {

inline constexpr std::uint32_t kVersion = 1;

// Hello.features
inline constexpr std::string_view kBatches = "batches";
inline constexpr std::string_view kDisks = "disks";
inline constexpr std::string_view kExpire = "expire";
inline constexpr std::string_view kForkWithLoans = "fork-with-loans";
inline constexpr std::string_view kGroups = "groups";
inline constexpr std::string_view kHoldings = "holdings";
inline constexpr std::string_view kIfRevision = "if-revision";
inline constexpr std::string_view kLatePools = "late-pools";
inline constexpr std::string_view kPatch = "patch";
inline constexpr std::string_view kRetirements = "retirements";
inline constexpr std::string_view kSparse = "sparse";
inline constexpr std::string_view kWatch = "watch";
inline constexpr std::array kFeatures{kBatches,    kDisks,     kExpire, kForkWithLoans, kGroups, kHoldings,
                                      kIfRevision, kLatePools, kPatch,  kRetirements,   kSparse, kWatch};

inline constexpr std::size_t kMaxRequestBytes = 4 * kMiB;
inline constexpr std::size_t kMaxReplyBytes = 32 * kMiB;
inline constexpr std::size_t kMaxDescriptors = 16;
// On a lifeline, this byte begins a one-way request (a "notice" in the proto), which with it is at most this long.
inline constexpr char kOneWayMark = 0;
inline constexpr std::size_t kMaxOneWayBytes = 2048;

inline constexpr std::size_t kMaxNameBytes = 1024;
inline constexpr std::size_t kMaxMetaBytes = 64 * kKiB;
inline constexpr std::size_t kMaxAnnotationBytes = 512 * kKiB;
inline constexpr std::size_t kMaxInlineIndexBytes = 32 * kKiB;
inline constexpr std::size_t kMaxTensorBuffers = 262144;
// A long index has a buffer of its own.
inline constexpr std::size_t kMaxParts = kMaxTensorBuffers + 1;
inline constexpr std::uint32_t kMaxSpares = 31;
inline constexpr std::size_t kMaxRememberedReplies = 256;
// The most items of a batch that one request serves.
inline constexpr std::size_t kMaxBatch = 256;
inline constexpr std::size_t kMaxBorrowed = 1024;
inline constexpr std::size_t kMaxWatchedImports = 4096;

// Index.flags
inline constexpr std::uint32_t kStrided = 1;
inline constexpr std::uint32_t kView = 2;
inline constexpr std::uint32_t kImage = 4;

// Each throws unless the text may be sent as what it says.
void check_name(std::string_view name);
void check_text(std::string_view what, std::string_view text);

}  // namespace tensord::wire
