#include "base/kept_fd.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <atomic>

#include "base/fail.hpp"

namespace tensord {

KeptFd::KeptFd(Fd descriptor) {
  if (!descriptor) return;
  struct stat file {};
  if (::fstat(descriptor.get(), &file) != 0) fail_errno("cannot examine a descriptor");
  identity_ = {.number = descriptor.release(), .device = file.st_dev, .inode = file.st_ino};
}

// The mark is the signal for O_ASYNC, which is never turned on. It varies, to tell the library's own apart too.
KeptFd KeptFd::marked(Fd descriptor) {
  // An emulator keeps the highest few for itself.
  constexpr unsigned kSignals = 56;
  static constinit std::atomic<unsigned> marks = 0;
  const int mark = static_cast<int>(1 + marks++ % kSignals);
  if (::fcntl(descriptor.get(), F_SETSIG, mark) != 0) fail_errno("cannot mark a descriptor");
  KeptFd kept(std::move(descriptor));
  kept.identity_.mark = mark;
  return kept;
}

int KeptFd::get() const {
  struct stat file {};
  const bool same = identity_.number >= 0 && ::fstat(identity_.number, &file) == 0 && file.st_dev == identity_.device &&
                    file.st_ino == identity_.inode &&
                    (identity_.mark == 0 || ::fcntl(identity_.number, F_GETSIG) == identity_.mark);
  return same ? identity_.number : -1;
}

void KeptFd::reset() {
  const Fd closing(get());
  forget();
}

}  // namespace tensord
