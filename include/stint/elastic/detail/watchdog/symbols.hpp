#pragma once

#include <cxxabi.h>
#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <fmt/core.h>
#include <link.h>
#include <sys/stat.h>

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <string>
#include <string_view>

#include <stint/core/detail/posix.hpp>

// Names the functions in a dump's stacks, from the symbol tables of the program and its libraries.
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

/// The function at an address of this process or, if that is stripped, its file and offset.
inline std::string function_at(const void* address) {
  Dl_info found{};
  void* extra = nullptr;
  if (::dladdr1(address, &found, &extra, RTLD_DL_LINKMAP) == 0) return "unknown";
  const auto& module = *static_cast<const link_map*>(extra);
  const auto offset = reinterpret_cast<std::uintptr_t>(address) - module.l_addr;
  const unique_fd file{
      ::open(*module.l_name != '\0' ? module.l_name : "/proc/self/exe", O_RDONLY | O_CLOEXEC)};
  if (struct stat status{}; file && ::fstat(file.get(), &status) == 0 && status.st_size > 0) {
    const auto size = static_cast<std::size_t>(status.st_size);
    const auto image = map_file(file.get(), 0, size, PROT_READ);
    const auto symbol = symbol_in({reinterpret_cast<const char*>(image.get()), size}, offset);
    if (!symbol.empty()) return short_name(symbol);
  }
  const std::string_view path{found.dli_fname};
  return fmt::format("{}+{:#x}", path.substr(path.rfind('/') + 1), offset);
}

}  // namespace stint::detail
