#pragma once

#include <tensord/tensord.hpp>

#include <functional>

#include "glib.hpp"

// How an element reaches the daemon, waits for it, and reports its failures.
namespace tensord::gst {

// The elements of a process share one client for each socket, so that one can send on what another received.
std::shared_ptr<const Client> shared_client(const std::string& socket);

// Runs `action`, and posts what it throws as the element's error. Returns whether it succeeded.
bool reporting_errors(GstElement* element, const std::function<void()>& action);

// A call that waits for as long as the pipeline wants, through a full pool and the daemon's absence.
struct Wait {
  GstElement* element = nullptr;
  // Asked between attempts. Anything but GST_FLOW_OK ends the wait.
  std::function<GstFlowReturn()> check;
  // Makes the channel's end anew after a full stop of the daemon, if the call uses one.
  std::function<void()> rejoin{};

  // `attempt` gets a short timeout, and returns false or throws if that ran out. Lasting failures are thrown.
  GstFlowReturn until(const std::function<bool(Seconds)>& attempt) const;
};

}  // namespace tensord::gst
