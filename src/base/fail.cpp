#include "base/fail.hpp"

#include <system_error>

namespace tensord {
namespace {

Code code_for(int error) {
  switch (error) {
    case ENOENT:
    case ENOTDIR: return Code::not_found;
    case ENOMEM:
    case ENOSPC:
    case EDQUOT:
    case EMFILE:
    case ENFILE: return Code::out_of_memory;
    case EACCES:
    case EPERM:
    case EROFS: return Code::permission_denied;
    case EEXIST: return Code::already_exists;
    case EISDIR:
    case ENAMETOOLONG: return Code::invalid_argument;
    default: return Code::system;
  }
}

}  // namespace

Error::Error(Code code, const std::string& message) : std::runtime_error(message), code_(code) {}
Error::~Error() = default;

std::string_view to_string(Code code) {
  switch (code) {
    case Code::not_found: return "not_found";
    case Code::out_of_memory: return "out_of_memory";
    case Code::permission_denied: return "permission_denied";
    case Code::timeout: return "timeout";
    case Code::invalid_argument: return "invalid_argument";
    case Code::unavailable: return "unavailable";
    case Code::closed: return "closed";
    case Code::already_exists: return "already_exists";
    case Code::unsupported: return "unsupported";
    case Code::system: return "system";
    case Code::changed: return "changed";
    case Code::failed: return "failed";
  }
  return "unknown";
}

std::string describe_errno(int error) { return std::generic_category().message(error); }

void fail_system(std::string_view what, int error) {
  fail(code_for(error), what, ": ", describe_errno(error), error == EMFILE ? " (raise the limit with ulimit -n)" : "");
}

}  // namespace tensord
