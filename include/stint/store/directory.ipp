#include <algorithm>
#include <filesystem>

#include <stint/core/detail/system.hpp>
#include <stint/store/detail/directory/files.hpp>
#include <stint/store/directory.hpp>

namespace stint {

namespace detail {

/// The operations of `directory_store`, which turn keys into the paths of files.
class directory_backend final : public erased::store_backend {
 public:
  explicit directory_backend(const std::string& path) {
    if (path.empty()) throw config_error{"a directory's path cannot be empty"};
    if (const auto scheme = path.find("://"); scheme != std::string::npos) {
      throw config_error{"there is no store for " + path.substr(0, scheme) +
                         ":// URLs; give the path of a directory"};
    }
    root_ = std::filesystem::absolute(path).string();
    while (root_.size() > 1 && root_.ends_with('/')) root_.pop_back();
  }

  void require_writable() const override try {
    draft_file{locate(".probe-" + random_token()), readers::owner}.try_linking();
  } catch (const storage_error& problem) {
    throw config_error{"the directory " + root_ + " is not writable: " + problem.what()};
  }

  bool create(key_in key, bytes_in bytes, readers who) const override {
    return draft_file{path_to_write(key), who}.write(bytes).publish_durably();
  }

  bool create_streaming(key_in key, bytes_in bytes, const arrival& await) const override {
    return draft_file{path_to_write(key)}.write(bytes, await).publish_durably();
  }

  bool create_from(key_in key, std::uint64_t size, const piece_maker& produce,
                   readers who) const override {
    return draft_file{path_to_write(key), who}.write(size, produce).publish_durably();
  }

  void replace(key_in key, bytes_in bytes) const override {
    draft_file{path_to_write(key)}.write(bytes).publish_over_existing();
  }

  void append(key_in key, bytes_in bytes) const override {
    const std::filesystem::path path{path_to_write(key)};
    const auto folder = open_or_make_directory(path.parent_path());
    const unique_fd file{::openat(folder.get(), path.filename().c_str(),
                                  O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666)};
    if (!file) fail_on("open", path);
    write_all(file.get(), bytes, path);
  }

  std::optional<std::size_t> read(key_in key, std::uint64_t offset,
                                  std::span<std::byte> into) const override {
    const file_reader file{locate(key)};
    return file.exists() ? std::optional{file.read(offset, into)} : std::nullopt;
  }

  std::optional<std::uint64_t> size(key_in key) const override {
    const file_reader file{locate(key)};
    return file.exists() ? std::optional{file.size()} : std::nullopt;
  }

  std::vector<std::string> list(key_in key) const override {
    std::error_code problem;
    auto names = names_in(locate(key), &problem);
    if (problem && problem.value() != ENOENT) fail_on("list", locate(key), problem.value());
    std::erase_if(names, [](key_in name) { return name.starts_with('.'); });
    std::ranges::sort(names);
    return names;
  }

  void remove(key_in key) const override {
    // A slash after the name of a link would stand for the link's target.
    const auto name = key.substr(0, key.find_last_not_of('/') + 1);
    if (foreign_link(name)) return;
    remove_files(locate(name));
  }

  std::string locate(key_in key) const override {
    if (("/" + key + "/").find("/../") != std::string::npos) {
      throw config_error{"the key '" + key + "' leads out of " + root_};
    }
    return key.empty() ? root_ : root_ + "/" + key;
  }

 private:
  /// The first symbolic link on the way to a key that leads out of the store, if there is one.
  std::optional<std::string> foreign_link(key_in key) const {
    for (auto end = key.find('/', key.find('/') + 1); end != std::string::npos;
         end = key.find('/', end + 1)) {
      auto folder = locate(key.substr(0, end));
      if (std::error_code absent; std::filesystem::is_symlink(folder, absent)) return folder;
    }
    return std::nullopt;
  }

  std::string path_to_write(key_in key) const {
    const auto link = foreign_link(key);
    if (!link) return locate(key);
    throw storage_error{"cannot write " + locate(key) + ", since " + *link +
                        " is a symbolic link; write to its target, or copy that here"};
  }

  std::string root_;
};

}  // namespace detail

directory_store::directory_store(const std::string& path)
    : store_handle{std::make_shared<detail::directory_backend>(path)} {}

directory_store directory_store::writable(const std::string& path) {
  directory_store result{path};
  result.require_writable();
  return result;
}

directory_store directory_store::existing(const std::string& path) {
  directory_store result{path};
  if (detail::unique_fd{::open(path.c_str(), O_DIRECTORY | O_CLOEXEC)}) return result;
  throw config_error{"cannot open the directory " + path + ": " + detail::errno_text()};
}

}  // namespace stint
