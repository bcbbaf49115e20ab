#pragma once

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <boost/locale/utf.hpp>
#include <cstring>
#include <iterator>
#include <string>
#include <string_view>
#include <utility>

#include <stint/core/detail/posix.hpp>
#include <stint/core/detail/text.hpp>
#include <stint/core/error.hpp>

namespace stint::detail::files {

inline constexpr std::size_t max_file_mebibytes = 512;
inline constexpr int max_nesting = 64;
inline constexpr const char* too_deep = "is nested deeper than the limit of 64";

inline void limit_size(const std::string& name, std::size_t bytes, std::size_t mebibytes,
                       const char* format) {
  if (bytes <= mebibytes << 20U) return;
  throw config_error{
      fmt::format("{}: is over the limit of {} MiB for {}", name, mebibytes, format)};
}

/// Reads a whole file, which may be a pipe.
inline std::string bytes_of_file(const std::string& path) {
  const auto check = [&](bool succeeded) {
    if (!succeeded) throw config_error{fmt::format("cannot read {}: {}", path, errno_text())};
  };
  const unique_fd file{::open(path.c_str(), O_RDONLY | O_CLOEXEC)};
  struct stat status{};
  check(file && ::fstat(file.get(), &status) == 0);
  std::string bytes;
  limit_size(path, static_cast<std::size_t>(status.st_size), max_file_mebibytes, "a file");
  bytes.reserve(static_cast<std::size_t>(status.st_size));
  for (std::array<char, 65'536> chunk{};;) {
    const auto count = ::read(file.get(), chunk.data(), chunk.size());
    if (count == 0) return bytes;
    check(count > 0 || errno == EINTR);
    if (count > 0) bytes.append(chunk.data(), static_cast<std::size_t>(count));
    limit_size(path, bytes.size(), max_file_mebibytes, "a file");
  }
}

/// Recognises a shell's prompt, as in `$ cat topology.conf`, `[root@head ~]#` or `PS C:\> kubectl`.
inline bool is_prompt(std::string_view line) {
  auto mark = line.find_first_of("$#>%");
  while (mark != npos && mark + 1 < line.size() && line[mark + 1] != ' ') {
    mark = line.find_first_of("$#>%", mark + 1);
  }
  if (mark == npos) return false;
  const auto start = line.substr(0, mark);
  if (start.find_first_of("=\"<") != npos) return false;
  return start.empty() || start.find_first_of("@~\\") != npos || start.starts_with("PS ") ||
         start.starts_with("bash-") || start.starts_with("sh-") || start.starts_with('(');
}

/// The text of a topology file, as UTF-8 with plain line ends, and errors that name its lines.
/// Prompts and fences that were pasted around the content are blanked, so lines keep their numbers.
class source {
 public:
  source(std::string name, std::string bytes) : name_{std::move(name)}, text_{std::move(bytes)} {
    limit_size(name_, text_.size(), max_file_mebibytes, "a file");
    if (text_.starts_with("\xff\xfe") || text_.starts_with("\xfe\xff")) convert_from_utf16();
    if (const auto zero = text_.find('\0'); zero != npos) {
      fail_at(zero, "has a zero byte; save it as UTF-8, or as UTF-16 with a byte-order mark");
    }
    replace("\xef\xbb\xbf", "");
    replace("\xc2\xa0", " ");
    replace("\r\n", "\n");
    replace("\r", "\n");
    // The colours in a terminal's log.
    replace("\x1b[", "", [&](std::size_t at) {
      return std::min(text_.find_first_not_of("0123456789;?", at), text_.size() - 1) + 1;
    });
    blank_the_surroundings();
  }

  const std::string& name() const { return name_; }
  std::string_view text() const { return text_; }

  [[noreturn]] void fail(std::size_t line, const std::string& cause) const {
    throw config_error{fmt::format("{}:{}: {}", name_, line, cause)};
  }

  [[noreturn]] void fail_at(std::size_t offset, const std::string& cause) const {
    const auto before = text().substr(0, offset);
    fail(static_cast<std::size_t>(std::count(before.begin(), before.end(), '\n')) + 1, cause);
  }

  /// `part` is a view of `text()`.
  [[noreturn]] void fail_at(std::string_view part, const std::string& cause) const {
    fail_at(static_cast<std::size_t>(part.data() - text_.data()), cause);
  }

 private:
  /// Uses Boost's decoder and not iconv, whose tables many container images leave out.
  void convert_from_utf16() {
    namespace utf = boost::locale::utf;
    const auto bytes = std::exchange(text_, {});
    std::u16string units(bytes.size() / 2, 0);
    std::memcpy(units.data(), bytes.data(), 2 * units.size());
    if (units.front() != 0xfeff) ::swab(bytes.data(), units.data(), 2 * std::ssize(units));
    for (auto at = units.begin() + 1; at != units.end();) {
      const auto point = utf::utf_traits<char16_t>::decode(at, units.end());
      if (!utf::is_valid_codepoint(point)) fail_at(text_.size(), "is not valid UTF-16");
      utf::utf_traits<char>::encode(point, std::back_inserter(text_));
    }
    if (bytes.size() % 2 != 0) fail_at(text_.size(), "is not valid UTF-16");
  }

  /// Replaces each `start`, and what follows it up to where `extend` says.
  template <class Extend = std::identity>
  void replace(std::string_view start, std::string_view new_text, Extend extend = {}) {
    std::string result;
    std::size_t done = 0;
    for (auto at = text_.find(start); at != npos; at = text_.find(start, done)) {
      result.append(text_, done, at - done).append(new_text);
      done = extend(at + start.size());
    }
    if (done > 0) text_ = std::move(result.append(text_, done));
  }

  bool blank_if_pasted(std::string_view line) {
    if (!line.starts_with('#') && !line.starts_with("```") && !is_prompt(line)) return false;
    std::fill_n(text_.begin() + (line.data() - text_.data()), line.size(), ' ');
    return true;
  }

  void blank_the_surroundings() {
    auto rest = trimmed(text_);
    while (!rest.empty() && blank_if_pasted(rest.substr(0, rest.find('\n')))) rest = trimmed(rest);
    while (!rest.empty() && blank_if_pasted(trimmed(rest.substr(rest.rfind('\n') + 1)))) {
      rest = trimmed(rest);
    }
  }

  std::string name_;
  std::string text_;
};

}  // namespace stint::detail::files
