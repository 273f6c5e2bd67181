#pragma once

#include <tensord/tensor.hpp>

#include "buffers/storage.hpp"
#include "tensor/layout.hpp"
#include "wire/messages.hpp"

// From what a Placement asks for to memory.
namespace tensord::detail {

class ClientState;
class Session;

// The writable pool of this kind that is named "default", else the first, else Session::kNoPool.
std::uint32_t preferred_pool(const std::vector<wire::Pool>& pools, Memory memory);

// Through whom a tensor reaches a pool. Nobody is asked until a pool is needed.
class Home {
 public:
  explicit Home(ClientState& client);
  // Its session unless that is lost, else the client that made it, else the process's own.
  explicit Home(Storage& storage);

  [[nodiscard]] Session& session() const;
  // As in ClientState.
  [[nodiscard]] Session& session_for_cache() const;
  [[nodiscard]] const std::shared_ptr<ClientState>& client() const { return client_; }

 private:
  Session* session_ = nullptr;
  std::shared_ptr<ClientState> client_;
};

enum class Fill { anything, zeros };

StorageRef allocate(const Home& home, const Placement& placement, std::uint64_t length, Fill fill);
// The same for what other processes must be able to map.
StorageRef allocate_shared(Session& session, const Placement& placement, std::uint64_t length,
                           Fill fill = Fill::anything);

// Whether the storage is where the placement asks. What it leaves open, any place satisfies.
bool satisfies(Storage& storage, const Placement& placement);

// The placement, with what it leaves open taken from where the source is, as far as the user may write there.
Placement near(Storage& source, Placement placement);

// A contiguous copy of a tensor.
Tensor copy_of(const Tensor& source, const Home& home, const Placement& placement);

}  // namespace tensord::detail
