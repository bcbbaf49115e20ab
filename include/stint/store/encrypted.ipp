#include <stint/store/detail/cache/scope.hpp>
#include <stint/store/detail/encryption/encrypted_objects.hpp>
#include <stint/store/detail/encryption/key_command.hpp>
#include <stint/store/detail/encryption/key_file.hpp>
#include <stint/store/encrypted.hpp>

namespace stint {

wrapping_key wrapping_key::from_file(const std::string& path) {
  return wrapping_key{std::make_shared<detail::key_wrapper>(detail::wrapper_from_file(path))};
}

wrapping_key wrapping_key::from_command(std::vector<std::string> command, seconds timeout) {
  return wrapping_key{std::make_shared<detail::key_wrapper>(
      detail::wrapper_from_command({std::move(command), timeout}))};
}

encrypted_store::encrypted_store(any_store inner, const wrapping_key& key,
                                 const std::vector<wrapping_key>& former) {
  std::vector wrappers{*key.wrapper_};
  for (const auto& each : former) wrappers.push_back(*each.wrapper_);
  objects_ = std::make_shared<detail::encrypted_objects>(std::move(inner), std::move(wrappers));
}

std::size_t encrypted_store::rewrap() const { return objects_->rewrap(); }

void encrypted_store::require_writable() const {
  detail::cache_scope::refuse_to_decrypt(locate(""));
  objects_->require_writable();
}

bool encrypted_store::create(const std::string& key, std::span<const std::byte> bytes,
                             readers who) const {
  return objects_for(key).create(key, bytes, {}, who);
}

bool encrypted_store::create_streaming(const std::string& key, std::span<const std::byte> bytes,
                                       const arrival& await) const {
  return objects_for(key).create(key, bytes, await, readers::anyone);
}

void encrypted_store::replace(const std::string& key, std::span<const std::byte> bytes) const {
  objects_for(key).replace(key, bytes);
}

void encrypted_store::append(const std::string& key, std::span<const std::byte> bytes) const {
  objects_for(key).append(key, bytes);
}

std::optional<std::size_t> encrypted_store::read(const std::string& key, std::uint64_t offset,
                                                 std::span<std::byte> into) const {
  detail::cache_scope::refuse_to_decrypt(locate(""));
  return objects_for(key).read(key, offset, into);
}

std::optional<std::uint64_t> encrypted_store::size(const std::string& key) const {
  return objects_for(key).size(key);
}

std::vector<std::string> encrypted_store::list(const std::string& key) const {
  auto names = objects_for(key).inner().list(key);
  const auto folder = key.empty() ? key : key + '/';
  std::erase_if(names, [&](const std::string& name) {
    return detail::keyed_name{folder + name}.is_reserved();
  });
  return names;
}

void encrypted_store::remove(const std::string& key) const { objects_for(key).inner().remove(key); }

std::string encrypted_store::locate(const std::string& key) const {
  return objects_->inner().locate(key);
}

detail::encrypted_objects& encrypted_store::objects_for(const std::string& key) const {
  if (detail::keyed_name{key}.is_reserved()) {
    throw config_error{fmt::format("{} is where the data keys are kept", locate(key))};
  }
  return *objects_;
}

}  // namespace stint
