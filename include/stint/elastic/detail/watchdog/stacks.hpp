#pragma once

#include <cxxabi.h>
#include <dirent.h>
#include <dlfcn.h>
#include <elf.h>
#include <execinfo.h>
#include <fcntl.h>
#include <fmt/core.h>
#include <link.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include <stint/core/detail/posix.hpp>
#include <stint/core/detail/serial_executor.hpp>
#include <stint/core/detail/system.hpp>
#include <stint/elastic/dump.hpp>

// Takes the stacks of this process's threads, and names their functions.
namespace stint::detail {

/// Demangles a symbol, and leaves out the arguments that would fill a screen.
inline std::string short_name(const std::string& symbol) {
  const std::unique_ptr<char, void (*)(void*)> plain{
      abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr), std::free};
  if (!plain) return symbol;
  std::string name;
  int depth = 0;
  for (const char* at = plain.get(); *at != '\0'; ++at) {
    const bool is_operator = depth == 0 && name.find("operator") != std::string::npos;
    if (*at == '(' || (*at == '<' && !is_operator)) ++depth;
    if (depth == 0 && (*at != ':' || !(name.empty() || name.ends_with("::")))) name += *at;
    if (depth > 0 && (*at == ')' || *at == '>')) --depth;
  }
  return name.substr(0, name.find(" [clone"));
}

/// The function that covers an address of an ELF file. `dladdr` knows only those that are exported.
inline std::string symbol_in(std::string_view image, std::uint64_t address) {
  const auto at = [&]<class T>(T blank, std::uint64_t offset) {
    if (offset < image.size()) image.copy(reinterpret_cast<char*>(&blank), sizeof blank, offset);
    return blank;
  };
  const auto file = at(Elf64_Ehdr{}, 0);
  const auto section = [&](std::uint64_t index) {
    return at(Elf64_Shdr{}, file.e_shoff + index * sizeof(Elf64_Shdr));
  };
  for (std::uint64_t index = 0; index < file.e_shnum; ++index) {
    const auto table = section(index);
    if ((table.sh_type != SHT_SYMTAB && table.sh_type != SHT_DYNSYM) ||
        table.sh_size > image.size()) {
      continue;
    }
    for (std::uint64_t offset = 0; offset < table.sh_size; offset += sizeof(Elf64_Sym)) {
      const auto symbol = at(Elf64_Sym{}, table.sh_offset + offset);
      if (ELF64_ST_TYPE(symbol.st_info) != STT_FUNC ||
          address - symbol.st_value >= symbol.st_size) {
        continue;
      }
      const auto name = section(table.sh_link).sh_offset + symbol.st_name;
      if (name < image.size())
        return std::string{image.substr(name, image.find('\0', name) - name)};
    }
  }
  return {};
}

/// The short name of the function at an address of the ELF file at `path`, unless that is stripped.
inline std::optional<std::string> function_in(const std::string& path, std::uint64_t address) {
  const unique_fd file{::open(path.c_str(), O_RDONLY | O_CLOEXEC)};
  struct stat status{};
  if (!file || ::fstat(file.get(), &status) != 0 || status.st_size <= 0) return std::nullopt;
  const auto size = static_cast<std::size_t>(status.st_size);
  const auto image = map_file(file.get(), 0, size, PROT_READ);
  const auto symbol = symbol_in({reinterpret_cast<const char*>(image.get()), size}, address);
  return symbol.empty() ? std::nullopt : std::optional{short_name(symbol)};
}

/// The function at an address of this process or, if that is stripped, its file and offset.
inline std::string function_at(const void* address) {
  Dl_info found{};
  void* extra = nullptr;
  if (::dladdr1(address, &found, &extra, RTLD_DL_LINKMAP) == 0) return "unknown";
  const auto& module = *static_cast<const link_map*>(extra);
  const auto offset = reinterpret_cast<std::uintptr_t>(address) - module.l_addr;
  if (auto name = function_in(*module.l_name != '\0' ? module.l_name : "/proc/self/exe", offset))
    return *std::move(name);
  const std::string_view path{found.dli_fname};
  return fmt::format("{}+{:#x}", path.substr(path.rfind('/') + 1), offset);
}

/// Collects the stacks of this process's threads for a dump. Each thread unwinds its own, in a
/// handler of `stack_signal`, which is installed at the first use unless the application has one.
class stack_collector {
 public:
  /// The stack of thread `first`, and then those of the others that can run the application's code.
  static std::vector<thread_stack> take_all(int first) {
    const std::scoped_lock lock{mutex};
    std::vector<thread_stack> stacks{take(first)};
    const std::unique_ptr<DIR, int (*)(DIR*)> threads{::opendir("/proc/self/task"), ::closedir};
    // NOLINTNEXTLINE(concurrency-mt-unsafe): the stream is this thread's own.
    while (const auto* entry = threads ? ::readdir(threads.get()) : nullptr) {
      const auto id = static_cast<int>(std::strtol(entry->d_name, nullptr, 10));
      if (id == 0 || id == first || stacks.size() == most_threads) continue;
      const auto name = name_of(id);
      if (!name.starts_with("stint-") || name == "stint-stream") stacks.push_back(take(id));
    }
    return stacks;
  }

 private:
  static constexpr std::size_t most_threads = 64;
  static constexpr int handler_frames = 2;

  static std::string file_of(int thread, const char* name) {
    return fmt::format("/proc/self/task/{}/{}", thread, name);
  }

  static std::string name_of(int thread) { return first_line_of(file_of(thread, "comm")); }

  static bool blocks_signal(int thread) {
    std::ifstream status{file_of(thread, "status")};
    for (std::string line; std::getline(status, line);) {
      if (!line.starts_with("SigBlk:")) continue;
      return (std::strtoull(&line[7], nullptr, 16) >> unsigned(stack_signal() - 1) & 1U) != 0;
    }
    return false;
  }

  static void unwind(int /*signal*/) {
    const int saved = errno;
    if (int self = ::gettid(); target_thread.compare_exchange_strong(self, 0)) {
      depth = ::backtrace(frames.data(), static_cast<int>(frames.size()));
    }
    errno = saved;
  }

  static bool has_handler() {
    struct sigaction action{};
    ::sigaction(stack_signal(), nullptr, &action);
    if (action.sa_handler != SIG_DFL) return action.sa_handler == unwind;
    ::backtrace(frames.data(), 1);  // Its first call loads the unwinder, which a handler must not.
    action.sa_handler = unwind;
    action.sa_flags = SA_RESTART;
    return ::sigaction(stack_signal(), &action, nullptr) == 0;
  }

  static bool has_answered_within(seconds limit) {
    const auto deadline = deadline_after(limit);
    while (depth < 0 && clock::now() < deadline) std::this_thread::sleep_for(seconds{5e-4});
    return depth >= 0;
  }

  /// Has a thread unwind into `frames`. Gives the reason if it did not, and otherwise null.
  static const char* interrupt(int thread) {
    if (depth < 0) return "no stack: another thread is stuck in the unwinder";
    if (!has_handler()) return "no stack: the application handles SIGRTMAX-3";
    if (blocks_signal(thread)) return "no stack: the thread blocks SIGRTMAX-3";
    depth = -1;
    target_thread = thread;
    ::syscall(SYS_tgkill, ::getpid(), thread, stack_signal());
    if (has_answered_within(seconds{0.5})) return nullptr;
    if (target_thread.exchange(0) == 0) {
      return has_answered_within(seconds{1}) ? nullptr : "no stack: the unwinder is stuck";
    }
    depth = 0;
    return "no stack: the thread takes no signal";
  }

  static thread_stack take(int thread) {
    thread_stack stack{name_of(thread)};
    if (const auto* problem = interrupt(thread)) {
      stack.frames = {problem, "in the kernel at " + first_line_of(file_of(thread, "wchan"))};
      return stack;
    }
    for (int level = handler_frames; level < depth; ++level) {
      // All but the first are return addresses, which can lie just past their function.
      const auto* address = static_cast<const char*>(frames[std::size_t(level)]);
      stack.frames.push_back(function_at(address - (level > handler_frames ? 1 : 0)));
    }
    return stack;
  }

  inline static std::mutex mutex;
  inline static std::atomic<int> target_thread = 0;
  inline static std::atomic<int> depth = 0;  ///< Negative while a thread has yet to answer.
  inline static std::array<void*, 64> frames{};
};

}  // namespace stint::detail
