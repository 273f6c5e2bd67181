#include "connection.hpp"

#include <mutex>
#include <thread>
#include <utility>

namespace tensord::gst {
namespace {

using Clock = std::chrono::steady_clock;

// The longest that a flush or a change of state waits for an attempt, while the daemon answers.
constexpr Seconds kAttempt{0.05};
constexpr Seconds kQuietFor{3};

void post_error(GstElement* element, Code code, const char* text) {
  GQuark domain = GST_RESOURCE_ERROR;
  int number = GST_RESOURCE_ERROR_FAILED;
  if (code == Code::out_of_memory) number = GST_RESOURCE_ERROR_NO_SPACE_LEFT;
  if (code == Code::permission_denied) number = GST_RESOURCE_ERROR_NOT_AUTHORIZED;
  if (code == Code::not_found || code == Code::unavailable) number = GST_RESOURCE_ERROR_NOT_FOUND;
  if (code == Code::invalid_argument) {
    domain = GST_STREAM_ERROR;
    number = GST_STREAM_ERROR_FORMAT;
  }
  gst_element_message_full(element, GST_MESSAGE_ERROR, domain, number, g_strdup(text), nullptr, __FILE__, __func__,
                           __LINE__);
}

}  // namespace

std::shared_ptr<const Client> shared_client(const std::string& socket) {
  static std::mutex mutex;
  static std::map<std::string, std::weak_ptr<const Client>> clients;
  const char* from_environment = g_getenv("TENSORD_SOCKET");
  const std::string key = socket.empty() && from_environment != nullptr ? from_environment : socket;
  {
    const std::lock_guard lock(mutex);
    std::erase_if(clients, [](const auto& entry) { return entry.second.expired(); });
    if (auto client = clients[key].lock()) return client;
  }
  // Without the lock, so that a silent daemon does not hold up the elements of another.
  auto client = std::make_shared<const Client>(connect({.socket = socket}));
  const std::lock_guard lock(mutex);
  clients[key] = client;
  return client;
}

bool reporting_errors(GstElement* element, const std::function<void()>& action) {
  try {
    action();
    return true;
  } catch (const Error& error) {
    post_error(element, error.code(), error.what());
  } catch (const std::exception& error) {
    post_error(element, Code::system, error.what());
  }
  return false;
}

GstFlowReturn Wait::until(const std::function<bool(Seconds)>& attempt) const {
  const Clock::time_point began = Clock::now();
  bool lost = false;
  bool warned = false;
  while (true) {
    const Clock::time_point tried = Clock::now();
    try {
      if (lost && rejoin) rejoin();
      lost = false;
      if (attempt(kAttempt)) return GST_FLOW_OK;
    } catch (const Error& error) {
      const Code code = error.code();
      const Seconds took = Clock::now() - tried;
      // A pool that is only full is waited for, while a frame that can never fit is refused at once.
      const bool is_full = code == Code::out_of_memory && took >= kAttempt / 2;
      if (code != Code::timeout && code != Code::unavailable && code != Code::closed && !is_full) throw;
      // A silent daemon gets seconds of grace. A client that has found a new daemon closes the ends of the old one.
      if (code == Code::closed || (code == Code::unavailable && took < Seconds(1))) {
        lost = true;
        std::this_thread::sleep_for(kAttempt);
      }
      if (code != Code::timeout && Clock::now() - began >= kQuietFor && !std::exchange(warned, true)) {
        gst_element_message_full(element, GST_MESSAGE_WARNING, GST_RESOURCE_ERROR, GST_RESOURCE_ERROR_BUSY,
                                 g_strconcat("still waiting: ", error.what(), nullptr), nullptr, __FILE__, __func__,
                                 __LINE__);
      }
    }
    if (const GstFlowReturn flow = check(); flow != GST_FLOW_OK) return flow;
  }
}

}  // namespace tensord::gst
