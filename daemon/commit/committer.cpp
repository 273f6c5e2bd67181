#include "daemon/commit/committer.hpp"

#include <cassert>

namespace tensord::daemon {

void Committer::carry_out() {
  broker::Output& output = parts_.broker.output();
  // Before a record removes the link that such an end sleeps on.
  for (const broker::EndId end : output.wakes) parts_.links.wake(end);
  output.wakes.clear();

  parts_.recorder.write_down(output.records, parts_.broker.state());
  [[maybe_unused]] const std::size_t written = output.records.size();
  parts_.broker.publish();
  for (const broker::Record& record : output.records) parts_.provisioner.act_on(record);
  parts_.disks.act_on(output);
  for (broker::Answer& answer : output.answers) parts_.replies.deliver(std::move(answer));
  assert(output.records.size() == written && "a record has missed the journal");

  parts_.memory.after_event(output.records);
  output.answers.clear();
  output.records.clear();
  if (constexpr std::size_t kKeptRecords = 1024; output.records.capacity() > kKeptRecords) output = {};
  parts_.supervisor.follow_up();
  parts_.timekeeper.after_event();
}

}  // namespace tensord::daemon
