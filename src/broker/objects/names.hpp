#pragma once

#include "broker/disk/fetches.hpp"
#include "broker/objects/values.hpp"

namespace tensord::broker {

// Gives out the values under names, wherever they are, until their time to live is over. Of the callers that want to
// make a missing name, one is elected and the others wait for its Put.
class Names {
 public:
  Names(Context& context, const Access& access, Holds& holds, const Disks& disks, Copies& copies, Fetches& fetches,
        Values& values)
      : context_(context),
        access_(access),
        holds_(holds),
        disks_(disks),
        copies_(copies),
        fetches_(fetches),
        values_(values) {}

  Outcome serve(Call& call, const wire::Get& get);

  // The two halves of a Get that finds its name in memory.
  wire::Found grant(const Call& call, const Name& name, bool writable);
  void note_use(const std::string& key, const Name& name);
  // It must be in memory, and keeps its copy.
  void remove(const std::string& name) { remove_from_memory(context_, holds_, name); }
  // Removes those whose time to live is over.
  void expire();

 private:
  [[noreturn]] static void refuse_writing(const std::string& name);
  wire::Elected elect(const Call& call, const std::string& name);

  Context& context_;
  const Access& access_;
  Holds& holds_;
  const Disks& disks_;
  Copies& copies_;
  Fetches& fetches_;
  Values& values_;
};

}  // namespace tensord::broker
