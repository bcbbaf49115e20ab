#pragma once

#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/detail/text.hpp>
#include <stint/core/environment.hpp>
#include <stint/core/error.hpp>
#include <stint/store/cached.hpp>
#include <stint/store/encrypted.hpp>

namespace stint {

/// Wraps a store in the cache and the encryption that the `STINT_CACHE_*` and `STINT_*KEY_*`
/// variables ask for. Give it to `options.wrap_checkpoints`, or call it on any store.
class store_wrappers {
 public:
  /// Reads key files now.
  explicit store_wrappers(const environment& variables = environment::of_process())
      : key_{key_in(variables, "STINT_KEY")} {
    if (auto former = key_in(variables, "STINT_FORMER_KEY")) {
      if (!key_) throw config_error{"a former key needs a present one; give --key-file"};
      former_.push_back(*std::move(former));
    }
    cache_.folder = variables.text("STINT_CACHE_DIR").value_or("");
    if (const auto size = variables.number<int>("STINT_CACHE_GIB")) {
      if (*size < 1) throw config_error{"STINT_CACHE_GIB must be at least 1"};
      cache_.capacity = static_cast<std::uint64_t>(*size) << 30U;
    }
  }

  /// The encryption goes outside, so that the cache holds only ciphertext.
  any_store operator()(any_store inner) const {
    if (!cache_.folder.empty()) inner = cached_store{inner, cache_};
    if (key_) inner = encrypted_store{inner, *key_, former_};
    return inner;
  }

  /// As `encrypted_store::rewrap`, but it throws if there is no key to rewrap.
  std::size_t rewrap(const any_store& inner) const {
    if (!key_) throw config_error{"there is no key to wrap with; give --key-file or --key-command"};
    const auto keys = encrypted_store{inner, *key_, former_}.rewrap();
    if (keys > 0) return keys;
    throw config_error{inner.locate("") +
                       " has no data key; name the folder that holds `checkpoints`"};
  }

 private:
  static bool can_run(const std::string& program, const environment& variables) {
    if (program.find('/') != std::string::npos) return ::access(program.c_str(), X_OK) == 0;
    for (auto& folder :
         detail::separated_by(':', variables.text("PATH").value_or("/bin:/usr/bin"))) {
      if (::access(folder.append("/").append(program).c_str(), X_OK) == 0) return true;
    }
    return false;
  }

  static std::optional<wrapping_key> key_in(const environment& variables, const std::string& name) {
    for (const auto* ending : {"_FILE", "_COMMAND"}) detail::refuse_empty(variables, name + ending);
    const auto file = variables.text(name + "_FILE");
    const auto command = variables.text(name + "_COMMAND");
    if (file && command) throw config_error{name + "_FILE and _COMMAND are both set; choose one"};
    if (file) return wrapping_key::from_file(*file);
    if (!command) return std::nullopt;
    std::vector<std::string> words;
    for (auto rest = detail::trimmed(*command); !rest.empty();)
      words.emplace_back(detail::take_word(rest));
    if (words.empty() || !can_run(words[0], variables)) {
      throw config_error{name + "_COMMAND names no program that can be run"};
    }
    return wrapping_key::from_command(std::move(words));
  }

  std::optional<wrapping_key> key_;
  std::vector<wrapping_key> former_;
  cache_options cache_;
};

}  // namespace stint
