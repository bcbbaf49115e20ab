#include <stint/store/detail/encryption/backend.hpp>
#include <stint/store/detail/encryption/key_wrappers.hpp>
#include <stint/store/encrypted.hpp>

namespace stint {

wrapping_key wrapping_key::from_file(const std::string& path) {
  return wrapping_key{std::make_shared<detail::key_file>(path)};
}

wrapping_key wrapping_key::from_command(std::vector<std::string> command, seconds timeout) {
  if (command.empty() || command[0].empty()) throw config_error{"the key command is empty"};
  return wrapping_key{std::make_shared<detail::key_command>(std::move(command), timeout)};
}

encrypted_store::encrypted_store(any_store inner, const wrapping_key& key,
                                 const std::vector<wrapping_key>& former)
    : store_handle{std::make_shared<detail::encrypted_backend>(std::move(inner), [&] {
        std::vector wrappers{key.wrapper_};
        for (const auto& each : former) wrappers.push_back(each.wrapper_);
        return wrappers;
      }())} {}

std::size_t encrypted_store::rewrap() const {
  return static_cast<const detail::encrypted_backend&>(backend()).rewrap();
}

}  // namespace stint
