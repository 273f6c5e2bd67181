#pragma once

#include <tensord/export.h>

#include <stdexcept>
#include <string>
#include <string_view>

namespace tensord {

/// Why a call failed. The numbers are those of the wire protocol and of the C API, and never change.
enum class Code {
  not_found = 1,          ///< No such name, ticket, key, pool or file.
  out_of_memory = 2,      ///< A pool, a quota, a limit or the machine is full.
  permission_denied = 3,  ///< The user lacks the right, or the tensor is read-only.
  timeout = 4,            ///< A wait ran out.
  invalid_argument = 5,   ///< An argument or a file is wrong.
  unavailable = 6,        ///< There is no daemon to talk to, or nobody to answer a request.
  closed = 7,             ///< The handle is closed or empty, or a channel's senders have gone.
  already_exists = 8,     ///< The name is taken.
  unsupported = 9,        ///< This machine, build or daemon cannot do it.
  system = 10,            ///< The operating system failed in some other way.
  changed = 11,           ///< A name has another revision, or a file or a tensor changed while it was read.
  failed = 12,            ///< The receiver of a request has failed it. The message is that receiver's.
};

/// The code's name, such as "not_found".
TENSORD_API std::string_view to_string(Code code);

/// Every failure of the library. `what()` names the cause and, where there is one, the cure.
class TENSORD_API Error : public std::runtime_error {
 public:
  Error(Code code, const std::string& message);
  ~Error() override;

  [[nodiscard]] Code code() const noexcept { return code_; }

 private:
  Code code_;
};

}  // namespace tensord
