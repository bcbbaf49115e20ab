// Uses the directory store at DIR through the wrappers that its environment asks for.
//   wrapped_store DIR create|append KEY...   from standard input
//   wrapped_store DIR read KEY...            to standard output, once standard input has ended
//   wrapped_store DIR job                    counts to STEPS as a rank of a job
// CACHE, CAPACITY and PATIENCE make a cache, and KEY_FILE or KEY_COMMAND and TIMEOUT encrypt.
// Each read of the directory is noted in READ_LOG. With STOP_AT_READ, the process then stops.
#include <csignal>
#include <iostream>
#include <iterator>
#include <string>
#include <vector>

#include <stint/stint.hpp>
#include <stint/store/cached.hpp>
#include <stint/store/encrypted.hpp>

namespace {

struct logging_store : stint::directory_store {
  stint::environment variables;

  std::optional<std::size_t> read(const std::string& key, std::uint64_t offset,
                                  std::span<std::byte> into) const {
    if (const auto log = variables.text("READ_LOG")) {
      const auto line = std::to_string(offset).append(" ").append(key).append("\n");
      stint::directory_store{"/"}.append(*log, stint::detail::bytes_of(line));
    }
    if (variables.number<std::uint64_t>("STOP_AT_READ") == offset) std::raise(SIGSTOP);
    return directory_store::read(key, offset, into);
  }
};

stint::any_store open_store(const std::string& path, const stint::environment& given) {
  stint::any_store store = logging_store{stint::directory_store{path}, given};
  if (const auto folder = given.text("CACHE")) {
    store = stint::cached_store{
        store,
        {.folder = *folder,
         .capacity = given.number<std::uint64_t>("CAPACITY").value_or(1U << 30U),
         .block_bytes = 1U << 20U,
         .patience = stint::seconds{given.number<double>("PATIENCE").value_or(600)}}};
  }
  if (const auto file = given.text("KEY_FILE")) {
    store = stint::encrypted_store{store, stint::wrapping_key::from_file(*file)};
  } else if (const auto command = given.text("KEY_COMMAND")) {
    const stint::seconds timeout{given.number<double>("TIMEOUT").value_or(600)};
    store = stint::encrypted_store{
        store, stint::wrapping_key::from_command({*command, "an argument"}, timeout)};
  }
  return store;
}

void count_steps(const stint::any_store& store, std::int64_t steps) {
  auto options = stint::options::from_environment();
  options.run_store = store;
  options.checkpoint_every = 5;
  std::array<std::int64_t, 1> count{};
  stint::cpu::stream stream;
  stint::state state;
  state.add("count", count);
  stint::job<stint::host> job{options};
  job.run([&](auto& gen) {
    gen.restore(state);
    const auto start = count[0];
    while (gen.steps_remain(steps)) gen.commit(stream, [&] { ++count[0]; });
    if (gen.is_coordinator()) std::cout << "from " << start << " to " << count[0] << '\n';
  });
}

void print(const stint::any_store& store, const std::string& key) {
  std::string part(700'000, '\0');
  for (std::uint64_t offset = 0;; offset += part.size()) {
    const auto got = store.read(key, offset, std::as_writable_bytes(std::span{part}));
    if (!got) throw stint::error{key + " is absent"};
    std::cout.write(part.data(), static_cast<std::streamsize>(*got));
    if (*got < part.size()) return;
  }
}

}  // namespace

int main(int argc, char** argv) {
  return stint::guarded_main([&] {
    const std::vector<std::string> words(argv + 1, argv + argc);
    const auto given = stint::environment::of_process();
    const auto store = open_store(words.at(0), given);
    const auto& verb = words.at(1);
    if (verb == "job") return count_steps(store, given.number<std::int64_t>("STEPS").value());
    std::ios::sync_with_stdio(false);
    const std::string input{std::istreambuf_iterator{std::cin}, {}};
    for (const auto& key : std::span{words}.subspan(2)) {
      if (verb == "read") print(store, key);
      if (verb == "create") store.create(key, stint::detail::bytes_of(input));
      if (verb == "append") store.append(key, stint::detail::bytes_of(input));
    }
  });
}
