#include <filesystem>
#include <set>

#include <stint/store/detail/directory/files.hpp>
#include <stint/store/directory.hpp>

namespace stint {

directory_store::directory_store(const std::string& path) {
  if (path.empty()) throw config_error{"a directory's path cannot be empty"};
  if (const auto scheme = path.find("://"); scheme != std::string::npos) {
    throw config_error{"there is no store for " + path.substr(0, scheme) +
                       ":// URLs; give the path of a directory"};
  }
  root_ = std::filesystem::absolute(path).string();
  while (root_.size() > 1 && root_.ends_with('/')) root_.pop_back();
}

directory_store directory_store::writable(const std::string& path) {
  directory_store result{path};
  result.require_writable();
  return result;
}

directory_store directory_store::existing(const std::string& path) {
  directory_store result{path};
  if (!detail::unique_fd{::open(path.c_str(), O_DIRECTORY | O_CLOEXEC)}) {
    throw config_error{"cannot open the directory " + path + ": " + detail::errno_text()};
  }
  return result;
}

void directory_store::require_writable() const try {
  detail::draft_file{locate(".probe-" + detail::random_token()), readers::owner}.try_linking();
} catch (const storage_error& problem) {
  throw config_error{"the directory " + root_ + " is not writable: " + problem.what()};
}

bool directory_store::create(const std::string& key, std::span<const std::byte> bytes,
                             readers who) const {
  detail::draft_file draft{path_to_write(key), who};
  draft.write(bytes);
  return draft.publish_durably();
}

bool directory_store::create_streaming(const std::string& key, std::span<const std::byte> bytes,
                                       const arrival& await) const {
  detail::draft_file draft{path_to_write(key)};
  draft.write(bytes, await);
  return draft.publish_durably();
}

bool directory_store::create_from(const std::string& key, std::uint64_t size,
                                  const piece_maker& produce, readers who) const {
  detail::draft_file draft{path_to_write(key), who};
  draft.write(size, produce);
  return draft.publish_durably();
}

void directory_store::replace(const std::string& key, std::span<const std::byte> bytes) const {
  detail::draft_file draft{path_to_write(key)};
  draft.write(bytes);
  draft.publish_over_existing();
}

void directory_store::append(const std::string& key, std::span<const std::byte> bytes) const {
  const std::filesystem::path path{path_to_write(key)};
  const auto folder = detail::open_or_make_directory(path.parent_path());
  const detail::unique_fd file{::openat(folder.get(), path.filename().c_str(),
                                        O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666)};
  if (!file) detail::fail_on("open", path);
  detail::write_all(file.get(), bytes, path);
}

std::optional<std::size_t> directory_store::read(const std::string& key, std::uint64_t offset,
                                                 std::span<std::byte> into) const {
  const detail::file_reader file{locate(key)};
  return file.exists() ? std::optional{file.read(offset, into)} : std::nullopt;
}

std::optional<std::uint64_t> directory_store::size(const std::string& key) const {
  const detail::file_reader file{locate(key)};
  return file.exists() ? std::optional{file.size()} : std::nullopt;
}

std::vector<std::string> directory_store::list(const std::string& key) const {
  std::set<std::string> names;
  std::error_code problem;
  for (std::filesystem::directory_iterator entry{locate(key), problem}, end;
       !problem && entry != end; entry.increment(problem)) {
    auto name = entry->path().filename().string();
    if (!name.starts_with('.')) names.insert(std::move(name));
  }
  if (problem && problem.value() != ENOENT) detail::fail_on("list", locate(key), problem.value());
  return {names.begin(), names.end()};
}

void directory_store::remove(const std::string& key) const {
  // A slash after the name of a link would stand for the link's target.
  const auto name = key.substr(0, key.find_last_not_of('/') + 1);
  if (foreign_link(name)) return;
  std::error_code problem;
  std::filesystem::remove_all(locate(name), problem);
  if (problem && problem.value() != ENOENT) detail::fail_on("remove", locate(key), problem.value());
}

std::string directory_store::locate(const std::string& key) const {
  if (("/" + key + "/").find("/../") != std::string::npos) {
    throw config_error{"the key '" + key + "' leads out of " + root_};
  }
  return key.empty() ? root_ : root_ + "/" + key;
}

std::optional<std::string> directory_store::foreign_link(const std::string& key) const {
  for (auto end = key.find('/', key.find('/') + 1); end != std::string::npos;
       end = key.find('/', end + 1)) {
    auto folder = locate(key.substr(0, end));
    if (std::error_code absent; std::filesystem::is_symlink(folder, absent)) return folder;
  }
  return std::nullopt;
}

std::string directory_store::path_to_write(const std::string& key) const {
  const auto link = foreign_link(key);
  if (!link) return locate(key);
  throw storage_error{"cannot write " + locate(key) + ", since " + *link +
                      " is a symbolic link; write to its target, or copy that here"};
}

}  // namespace stint
