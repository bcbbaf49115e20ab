// Opens the store at the given URL, and answers each line of its input with one line:
//   create|replace|append KEY TEXT [TIMES]    read|size|list|remove KEY
#include <iostream>
#include <sstream>
#include <string>

#include <stint/launch/guarded_main.hpp>

#include "stores.hpp"

namespace {

std::string answer(const stint::any_store& store, const std::string& line) {
  std::string verb;
  std::string key;
  std::string word;
  int times = 1;
  std::istringstream{line} >> verb >> key >> word >> times;
  std::string text;
  while (times-- > 0) text += word;
  const auto bytes = stint::detail::bytes_of(text);

  if (verb == "create") return store.create(key, bytes) ? "won" : "lost";
  if (verb == "read") return stint::detail::read_text(store, key).value_or("absent");
  if (verb == "size") {
    const auto size = store.size(key);
    return size ? std::to_string(*size) : "absent";
  }
  if (verb == "list") {
    for (const auto& name : store.list(key)) text += name + ' ';
    return text;
  }
  if (verb == "replace") {
    store.replace(key, bytes);
  } else if (verb == "append") {
    store.append(key, bytes);
  } else if (verb == "remove") {
    store.remove(key);
  } else {
    throw stint::error{"there is no command " + verb};
  }
  return "done";
}

std::string outcome(const stint::any_store& store, const std::string& line) try {
  return answer(store, line);
} catch (const stint::storage_error& problem) {
  return std::string{"storage_error: "} + problem.what();
} catch (const stint::config_error& problem) {
  return std::string{"config_error: "} + problem.what();
} catch (const stint::damage_error& problem) {
  return std::string{"damage_error: "} + problem.what();
}

}  // namespace

int main(int argc, char** argv) {
  return stint::guarded_main([&] {
    const auto store = stint::open_store(argc == 2 ? argv[1] : "", known_stores());
    for (std::string line; std::getline(std::cin, line);) {
      std::cout << outcome(store, line) << '\n' << std::flush;
    }
  });
}
