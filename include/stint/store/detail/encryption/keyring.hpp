#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <stint/core/detail/text.hpp>
#include <stint/store/detail/backoff.hpp>
#include <stint/store/detail/encryption/caches.hpp>
#include <stint/store/detail/encryption/key_record.hpp>

namespace stint::detail {

inline constexpr const char* data_keys_name = "stint-keys";

/// A store's key, split into the folder whose data key encrypts it and the name within that folder.
/// The folder is `checkpoints/NAME/`, or else empty for the root.
struct keyed_name {
  static constexpr std::string_view checkpoints = "checkpoints/";

  explicit keyed_name(const std::string& key)
      : folder{key.starts_with(checkpoints) ? key.substr(0, key.find('/', checkpoints.size()) + 1)
                                            : ""},
        name{key.substr(folder.size())} {}

  bool is_reserved() const { return name.substr(0, name.find('/')) == data_keys_name; }

  std::string folder;
  std::string name;
};

/// Finds, makes and rewraps the data keys of an `encrypted_store`. A folder's data key is the
/// highest-numbered record in its `stint-keys`. Writers agree on a key by creating record 1, and a
/// rewrap takes the next number, because only `create` is durable. Any thread may call.
class keyring {
 public:
  using key_pointer = std::shared_ptr<const data_key>;
  using wrapper_list = std::vector<std::shared_ptr<const key_wrapper>>;

  /// The first wrapper wraps, and all unwrap.
  keyring(any_store inner, wrapper_list wrappers)
      : inner_{std::move(inner)}, wrappers_{std::move(wrappers)} {}

  /// The folder's data key, or null if it has none.
  key_pointer current(const std::string& folder) {
    const auto found = newest_record(folder);
    return found ? unwrapped(folder, *found) : nullptr;
  }

  key_pointer for_reading(const std::string& folder, const std::string& expected_id) {
    const auto known = known_.find(folder + expected_id);
    return known ? known : current(folder);
  }

  /// Asks the store each time, since the folder may have been removed and begun again.
  key_pointer for_writing(const std::string& folder) {
    if (auto key = current(folder)) return key;
    require_right_wrapping_key(folder);
    make(folder);
    if (auto key = current(folder)) return key;
    throw storage_error{fmt::format("{} has vanished", inner_.locate(records_of(folder)))};
  }

  /// Tries all that a new checkpoint will do with the wrapping key. Writers with different keys
  /// find that out here, since the root has only one data key.
  void require_working_wrapper() {
    const bool has_worked = !numbers_in("").empty();
    for (backoff retries{seconds{3}};;) try {
        wrap(random_key(""), "");
        break;
      } catch (const storage_error& problem) {
        if (retries.pause()) continue;
        if (has_worked) throw;
        throw config_error{fmt::format("nothing can be saved in {}: {}; correct the key command",
                                       inner_.locate(""), problem.what())};
      }
    for_writing("");
  }

  std::size_t rewrap_all() {
    auto folders = checkpoint_folders();
    folders.emplace_back();
    std::size_t count = 0;
    std::string damage;
    for (const auto& folder : folders) {
      try {
        if (rewrap(folder)) ++count;
      } catch (const damage_error& problem) {
        damage += fmt::format("; {}", problem.what());
      }
    }
    if (damage.empty()) return count;
    throw damage_error{fmt::format("{} data keys are wrapped anew, but not all{}", count, damage)};
  }

 private:
  struct numbered_record : key_record {
    std::uint64_t number = 0;
  };

  static std::string records_of(const std::string& folder) { return folder + data_keys_name; }

  static std::string record_key(const std::string& folder, std::uint64_t number) {
    return fmt::format("{}/{}", records_of(folder), number);
  }

  std::vector<std::string> checkpoint_folders() const {
    std::vector<std::string> folders;
    for (const auto& name : inner_.list("checkpoints")) {
      const auto key = fmt::format("{}{}", keyed_name::checkpoints, name);
      if (!is_file(key)) folders.push_back(key + '/');
    }
    return folders;
  }

  /// Detects a stray file in `checkpoints`, below which a directory store cannot list.
  bool is_file(const std::string& key) const try {
    inner_.list(records_of(key + '/'));
    return false;
  } catch (const storage_error&) {
    if (std::byte first{}; inner_.read(key, 0, {&first, 1})) return true;
    throw;
  }

  std::vector<std::uint64_t> numbers_in(const std::string& folder) const {
    std::vector<std::uint64_t> numbers;
    for (const auto& name : inner_.list(records_of(folder))) {
      const auto number = leading_integer<std::uint64_t>(name);
      if (name == std::to_string(number)) numbers.push_back(number);
    }
    std::ranges::sort(numbers);
    return numbers;
  }

  std::optional<numbered_record> newest_record(const std::string& folder) const {
    byte_string bytes(key_record::longest);
    // A record that goes between the listing and the read has a successor, or no folder.
    for (std::uint64_t missed = 0;;) {
      const auto numbers = numbers_in(folder);
      if (numbers.empty() || numbers.back() <= missed) return std::nullopt;
      missed = numbers.back();
      const auto key = record_key(folder, numbers.back());
      const auto got = inner_.read(key, 0, bytes);
      if (!got) continue;
      auto record = key_record::decode(std::span{bytes}.first(*got), inner_.locate(key));
      // A store may be opened at one checkpoint, which is then its root.
      if (!folder.empty() && record.folder != folder) {
        throw damage_error{fmt::format("the data key {} was made for another folder, '{}'",
                                       inner_.locate(key), record.folder)};
      }
      return numbered_record{std::move(record), numbers.back()};
    }
  }

  key_pointer unwrapped(const std::string& folder, const key_record& record) {
    if (auto known = known_.find(folder + record.id)) return known;
    const std::scoped_lock one_at_a_time{wrapping_};
    if (auto known = known_.find(folder + record.id)) return known;
    return known_.keep(folder + record.id, unwrap_with_any(folder, record));
  }

  data_key unwrap_with_any(const std::string& folder, const key_record& record) const {
    std::vector<std::string> tried;
    for (const auto& wrapper : wrappers_) {
      if (auto key = unwrap(*wrapper, record)) return *std::move(key);
      tried.push_back(wrapper->name);
    }
    throw config_error{
        fmt::format("wrong key: {} was not wrapped by {}; give the key {} that it was written with",
                    inner_.locate(records_of(folder)), joined_by(" or ", tried),
                    record.how == key_wrapper::method::file ? "file" : "command")};
  }

  static std::optional<data_key> unwrap(const key_wrapper& wrapper, const key_record& record) {
    if (wrapper.how != record.how) return std::nullopt;
    auto material = wrapper.unwrap(bytes_of(record.wrapped));
    if (!material) return std::nullopt;
    data_key key{*std::move(material), record.folder};
    if (key.id != record.id) return std::nullopt;
    return key;
  }

  /// Makes a key's record, and tests that it unwraps: otherwise the data would be lost.
  std::string wrap(const data_key& key, const std::string& folder) const {
    const auto& wrapper = *wrappers_.front();
    const key_record record{wrapper.how, key.id, folder, wrapper.wrap(key.key)};
    if (unwrap(wrapper, record)) return record.encode();
    throw config_error{wrapper.name + " does not unwrap what it has wrapped"};
  }

  /// A job with a wrong key must not add checkpoints, which would push out the sound ones.
  void require_right_wrapping_key(const std::string& new_folder) {
    if (!new_folder.empty()) {
      for_writing("");
      require_key_of_last_rotation();
      return;
    }
    for (auto folders = checkpoint_folders(); !folders.empty(); folders.pop_back()) {
      try {
        if (current(folders.back())) return;
      } catch (const damage_error&) {  // NOLINT(bugprone-empty-catch): ask the one before.
      }
    }
  }

  /// A writer that has missed a rotation still knows the root's data key. It must not go on
  /// wrapping checkpoints with a key that its owner believes can go.
  void require_key_of_last_rotation() {
    const auto root = newest_record("");
    if (!root || root->number == 1 || root->number == last_rotation_) return;
    try {
      const std::scoped_lock one_at_a_time{wrapping_};
      unwrap_with_any("", *root);
    } catch (const config_error& problem) {
      throw config_error{
          fmt::format("{}. It was rewrapped after this process had started, so "
                      "restart the job with both keys",
                      problem.what())};
    }
    last_rotation_ = root->number;
  }

  static data_key random_key(const std::string& folder) {
    secret material;
    randomize(material.bytes());
    return {std::move(material), folder};
  }

  void make(const std::string& folder) {
    const std::scoped_lock one_at_a_time{wrapping_};
    if (!numbers_in(folder).empty()) return;
    auto key = random_key(folder);
    if (!inner_.create(record_key(folder, 1), bytes_of(wrap(key, folder)))) return;
    const auto name = folder + key.id;
    known_.keep(name, std::move(key));
  }

  bool rewrap(const std::string& folder) {
    const auto old = newest_record(folder);
    if (!old) return false;
    const auto next = record_key(folder, old->number + 1);
    if (!inner_.create(next, bytes_of(wrap(*unwrapped(folder, *old), old->folder)))) {
      throw storage_error{
          fmt::format("another process has just written {}; rewrap again", inner_.locate(next))};
    }
    for (const auto number : numbers_in(folder)) {
      if (number <= old->number) inner_.remove(record_key(folder, number));
    }
    return true;
  }

  any_store inner_;
  wrapper_list wrappers_;
  std::mutex wrapping_;  ///< Held while a command runs. Keys that are known do not wait for it.
  lru_cache<data_key> known_{64};
  std::atomic<std::uint64_t> last_rotation_ = 0;  ///< The root's last verified record.
};

}  // namespace stint::detail
