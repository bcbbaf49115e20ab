// Preloaded into a program, this numbers the file operations of the thread that writes checkpoints,
// and strikes at number FAULT_AT: with SIGKILL if FAULT is 0, otherwise with FAULT as the errno.
// With FAULT_LASTS all later ones fail too. A write that is struck first lets half through.
// The first operation waits for the end of standard input, so a test can give ranks their turns.
// With NO_LINKS, no thread can make a hard link, and with NO_EXCLUSIVE_RENAME none can rename a
// file on condition that its new name is free. With HELD_OPEN, a shard that is removed lingers as
// on NFS.
#include <dlfcn.h>
#include <sys/prctl.h>
#include <sys/types.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <string>
#include <string_view>

namespace {

int setting(const char* name) {
  const char* text = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return text == nullptr ? 0 : static_cast<int>(std::strtol(text, nullptr, 10));
}

template <class Result, class... Arguments>
Result call_real(const char* name, Arguments... arguments) {
  return reinterpret_cast<Result (*)(Arguments...)>(::dlsym(RTLD_NEXT, name))(arguments...);
}

bool is_due() {
  std::array<char, 16> thread{};
  ::prctl(PR_GET_NAME, thread.data());
  if (std::string_view{thread.data()} != "stint-save") return false;
  static int count = 0;
  if (char ignored = 0; ++count == 1) call_real<ssize_t>("read", 0, &ignored, sizeof ignored);
  return count == setting("FAULT_AT") ||
         (count > setting("FAULT_AT") && setting("FAULT_LASTS") != 0);
}

/// Names the operation on standard output.
int strike(std::string_view name) {
  for (const std::string_view text : {{"struck "}, name, {"\n"}}) {
    call_real<ssize_t>("write", 1, text.data(), text.size());
  }
  if (setting("FAULT") == 0) call_real<int>("raise", 9);
  errno = setting("FAULT");
  return -1;
}

template <class Result = int, class... Arguments>
Result intercept(const char* name, Arguments... arguments) {
  return is_due() ? strike(name) : call_real<Result>(name, arguments...);
}

}  // namespace

// The labels give these libc's names without meeting its declarations. Integers and pointers travel
// in the same registers, variadic or not, so five words forward the arguments of any of them.
#define INTERCEPT(name, Result)                                                    \
  Result stint_##name(void* a, void* b, void* c, void* d, void* e) __asm__(#name); \
  Result stint_##name(void* a, void* b, void* c, void* d, void* e) {               \
    return intercept<Result>(#name, a, b, c, d, e);                                \
  }

INTERCEPT(open, int)
INTERCEPT(openat, int)
INTERCEPT(mkdir, int)
INTERCEPT(pread, ssize_t)
INTERCEPT(fsync, int)
INTERCEPT(fdatasync, int)
INTERCEPT(unlinkat, int)

int stint_remove(const char* path) __asm__("remove");
int stint_remove(const char* path) {
  const std::string name{path};
  if (setting("HELD_OPEN") == 0 || !name.ends_with(".safetensors"))
    return intercept("remove", path);
  const auto hidden = name.substr(0, name.rfind('/')) + "/.nfs" + name.substr(name.rfind('/') + 1);
  return call_real<int>("rename", path, hidden.c_str());
}

int stint_renameat2(void* a, void* b, void* c, void* d, void* e) __asm__("renameat2");
int stint_renameat2(void* a, void* b, void* c, void* d, void* e) {
  if (setting("NO_EXCLUSIVE_RENAME") == 0) return call_real<int>("renameat2", a, b, c, d, e);
  errno = EINVAL;
  return -1;
}

int stint_linkat(void* a, void* b, void* c, void* d, void* e) __asm__("linkat");
int stint_linkat(void* a, void* b, void* c, void* d, void* e) {
  if (setting("NO_LINKS") == 0) return intercept("linkat", a, b, c, d, e);
  errno = EPERM;
  return -1;
}

ssize_t stint_write(int fd, const void* bytes, std::size_t count) __asm__("write");
ssize_t stint_write(int fd, const void* bytes, std::size_t count) {
  if (!is_due()) return call_real<ssize_t>("write", fd, bytes, count);
  call_real<ssize_t>("write", fd, bytes, count / 2);
  return strike("write");
}
