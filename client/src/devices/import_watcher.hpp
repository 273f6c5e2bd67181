#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

namespace tensord::detail {

class Session;

// Calls back when the buffers that one session has imported have lost their last holder, in whatever process.
//
// It is a client of its own with a thread of its own. So it outlives the session, as the buffers do, and the session's
// replies never pass through another thread. It ends a second after its last callback.
class ImportWatcher {
 public:
  // Keeps the watcher from ending during an import.
  class Lease {
   public:
    explicit Lease(const Session& importer);
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease();

    [[nodiscard]] const std::string& secret() const;
    // Call it while the buffer is still held.
    void watch(std::uint64_t segment, std::function<void()> callback) const;

   private:
    std::shared_ptr<ImportWatcher> watcher_;
  };

  explicit ImportWatcher(const Session& importer);

 private:
  void run() noexcept;
  void call_back(std::uint64_t segment) noexcept;
  bool awaits_any() const;
  bool end_if_idle();

  const std::string importer_;
  const std::shared_ptr<Session> session_;
  // A ForkExclusion guards these.
  std::map<std::uint64_t, std::function<void()>> callbacks_;
  unsigned leases_ = 0;
};

}  // namespace tensord::detail
