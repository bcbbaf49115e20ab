#include <atomic>
#include <condition_variable>
#include <list>
#include <numeric>
#include <random>
#include <set>

#include "token_files.hpp"

using namespace test::data;

namespace {

std::string llmc(const tokens& values, std::int32_t magic = 20240520, std::int32_t version = 1) {
  tokens header{magic, version, static_cast<std::int32_t>(values.size())};
  header.resize(256);
  return packed(header, 4).append(packed(values, magic == 20240801 ? 4 : 2));
}

/// A directory whose reads can be counted, failed and held up.
struct watched_store : stint::directory_store {
  enum class behavior : std::uint8_t { answers, fails, stalls };

  struct controls {
    void set(behavior next) {
      const std::scoped_lock lock{mutex};
      now = next;
      changed.notify_all();
    }

    void await_reads(int count) {
      std::unique_lock lock{mutex};
      changed.wait(lock, [&] { return reads >= count; });
    }

    std::mutex mutex;
    std::condition_variable changed;
    behavior now = behavior::answers;
    int reads = 0;
    bool released = false;
  };

  std::optional<std::size_t> read(const std::string& key, std::uint64_t offset,
                                  std::span<std::byte> into) const {
    std::unique_lock lock{control->mutex};
    ++control->reads;
    control->changed.notify_all();
    if (control->now == behavior::fails) throw stint::storage_error{"503 from the store"};
    if (control->now == behavior::stalls)
      control->changed.wait(lock, [&] { return control->released; });
    lock.unlock();
    return directory_store::read(key, offset, into);
  }

  std::shared_ptr<controls> control = std::make_shared<controls>();
};

using behavior = watched_store::behavior;

/// A rank's loader and state, as one process has them.
struct trainer {
  explicit trainer(const token_dataset& data, int ahead = 2) : loader{data, 7, ahead} {
    loader.add_to(state);
  }

  data_loader loader;
  stint::state state;
};

/// Shards of random lengths whose tokens count up through all of them.
struct random_corpus : folder {
  explicit random_corpus(std::mt19937& random) {
    const auto up_to = [&](unsigned most) {
      return static_cast<std::int32_t>(random() % most) + 1;
    };
    options = {.context = up_to(6), .stride = up_to(7), .threads = up_to(3)};
    const auto kind = random() % 3;
    std::int32_t first = kind == 2 ? 100'000 : 0;
    for (int shard = up_to(5); shard > 0; --shard) {
      const auto length = up_to(30) + (starts.empty() ? 6 : 0);
      const auto values = counting(first, static_cast<std::size_t>(length));
      const std::array files{packed(values, 2), llmc(values), llmc(values, 20240801, 7)};
      put(std::to_string(9 - shard) + ".bin", files.at(kind));
      for (std::int64_t at = 0; at + options.context < length; at += options.stride) {
        starts.push_back(first + static_cast<std::int32_t>(at));
      }
      first += length;
    }
  }

  void check(const stint::token_batch& rows) const {
    tokens inputs;
    for (const auto sample : rows.samples) {
      for (int i = 0; i < options.context; ++i) inputs.push_back(starts.at(sample) + i);
    }
    REQUIRE(rows.inputs == inputs);
    for (auto& each : inputs) ++each;
    REQUIRE(rows.targets == inputs);
  }

  stint::dataset_options options;
  tokens starts;  ///< The first token of each sample.
};

void check_passes(const indices& dealt, std::uint64_t samples) {
  REQUIRE(dealt.size() >= samples);
  for (std::size_t pass = 0; (pass + 1) * samples <= dealt.size(); ++pass) {
    const auto part = std::span{dealt}.subspan(pass * samples, samples);
    CHECK(std::set(part.begin(), part.end()).size() == samples);
  }
  CHECK(dealt == stint::sampler{samples, 7}.next(std::ssize(dealt), {}));
}

}  // namespace

TEST_SUITE_BEGIN("data");

TEST_CASE("each format yields its tokens") {
  const folder dir;
  const auto second_row = [&](const std::string& key, const std::string& bytes,
                              stint::token_format format = {}) {
    dir.put(key, bytes);
    const auto data = dir.open(key, {.context = 2, .format = format});
    CHECK(data.samples() == 2);
    return data.read({1}).targets;
  };
  const tokens values{1, 2, 3, 50256, 65535};
  CHECK(second_row("gpt2", llmc(values)) == tokens{50256, 65535});
  CHECK(second_row("train.bin", packed(values, 2)) == tokens{50256, 65535});
  CHECK(second_row("l.bin", llmc({1, 2, 3, 4, 128255, 6}, 20240801, 7)) == tokens{4, 128255});
  CHECK(second_row("a.txt", "abc\xc3\xa9") == tokens{0xc3, 0xa9});
  CHECK(second_row("marked.txt",
                   "\xef\xbb\xbf"
                   "abc\r\n") == tokens{'\r', '\n'});
  CHECK(second_row("t.dat", packed(values, 2), stint::token_format::nanogpt)[0] == 50256);
  CHECK(second_row("text.bin", "abcde", stint::token_format::text) == tokens{'d', 'e'});
}

TEST_CASE("a file without a header is taken for 16-bit tokens only if it looks so") {
  const folder dir;
  const auto drawn_below = [](std::uint32_t vocabulary) {
    std::mt19937 random{vocabulary};
    tokens values(600);
    for (auto& each : values) each = static_cast<std::int32_t>(random() % vocabulary);
    return values;
  };
  const auto read = [&](const std::string& bytes, stint::token_format format = {}) {
    dir.put("a.bin", bytes);
    return dir.open("a.bin", {.context = 599, .format = format}).read({0}).inputs;
  };
  for (const auto vocabulary : {4U, 65U, 256U, 1000U, 32'000U, 65'536U, 262'144U}) {
    CAPTURE(vocabulary);
    const auto values = drawn_below(vocabulary);
    const tokens expected{values.begin(), values.end() - 1};
    if (vocabulary <= 65'536) CHECK(read(packed(values, 2)) == expected);
    CHECK_FAILS(config_error, "a.bin seems to hold 32-bit tokens", read(packed(values, 4)));
    CHECK(read(packed(values, 4), stint::token_format::uint32) == expected);

    tokens padded;
    for (const auto each : values) padded.insert(padded.end(), {each, 0});
    CHECK_FAILS(config_error, "64-bit tokens", read(packed(padded, 4)));
    auto reversed = packed(values, 4);
    std::ranges::reverse(reversed);
    CHECK_FAILS(config_error, "big-endian", read(reversed));
  }
  CHECK_FAILS(config_error, "8-bit tokens", read(packed(drawn_below(65), 1)));
  std::string prose;
  while (prose.size() < 2000) prose += "Gr\xc3\xbc\xc3\x9f Gott, wie geht es?\r\n";
  CHECK_FAILS(config_error, "text or", read(prose));
  CHECK_FAILS(config_error, "zeros", read(std::string(1200, '\0')));
  CHECK(read(std::string(1200, '\0'), stint::token_format::nanogpt) == tokens(599));
  CHECK_FAILS(config_error, "no multiple of 4", read("abcdef", stint::token_format::uint32));
}

TEST_CASE("one refusal names each bad file and its cause") {
  const folder dir;
  const auto good = llmc(counting(0, 10));
  const std::vector<std::array<std::string, 3>> files{
      {"cut.bin", good.substr(0, 1030), "has 1030 bytes, but the 10 tokens that it announces take"},
      {"head.bin", good.substr(0, 12), "has 12 bytes, too few for llm.c's header"},
      {"later.bin", llmc({1}, 20240520, 2), "has version 2, not 1"},
      {"weights.bin", llmc({1}, 20240326, 3), "has the magic number 20240326"},
      {"odd.bin", "abc", "has 3 bytes, an odd number"},
      {"empty.bin", "", "is empty"},
      {"plain.bin", "abcd", "holds nanoGPT tokens, but a.bin holds llm.c GPT-2 tokens"},
      {"lfs.bin", "version https://git-lfs.github.com/spec/v1\n", "seems to be a Git LFS pointer"},
      {"text.gz", "\x1f\x8b\x08 ", "seems to be compressed with gzip"},
      {"wide.txt", packed({0xfeff, 'a'}, 2), "seems to be binary or UTF-16"}};
  dir.put("a.bin", good);
  for (const auto& [key, bytes, cause] : files) dir.put(key, bytes);
  const auto message = test::message_of<config_error>([&] { dir.open("*"); });
  for (const auto& [key, bytes, cause] : files) {
    CHECK(message.c_str() == doctest::Contains{dir.path(key).append(" ").append(cause).c_str()});
  }
  dir.put("more/b.bin", good);
  CHECK_FAILS(config_error, "more is a folder", dir.open("more"));
  CHECK_FAILS(config_error, "b.bin does not exist", dir.open("b.bin"));
  CHECK_FAILS(config_error, "no data file matches", dir.open("more/*.txt"));
  CHECK_FAILS(config_error, "twice", token_dataset(dir.store(), {"more/*", "more/b.bin"}, {4}));
  CHECK_FAILS(config_error, "a context of 10 needs at least 11", dir.open("a.bin", {10}));
  CHECK_FAILS(config_error, "context is 0", dir.open("a.bin", {}));
  CHECK_FAILS(config_error, "no sample 2 among 2", dir.open("a.bin").read({2}));
}

TEST_CASE("a token outside the vocabulary and a file that changes are named") {
  const folder dir;
  dir.put("a.bin", llmc({1, 2, 3, 4, 5, -1, 7, 8, 9}, 20240801, 7));
  const auto data = dir.open("a.bin");
  CHECK_FAILS(stint::damage_error, "token 5 of the data file", data.read({1}));
  CHECK_FAILS(stint::damage_error, "a.bin is 5, but the vocabulary has only 5",
              dir.open("a.bin", {.context = 4, .vocabulary = 5}).read({0}));
  dir.put("a.bin", llmc({1}));
  CHECK_FAILS(stint::damage_error, "a.bin has shrunk", data.read({0}));
  dir.store().remove("a.bin");
  CHECK_FAILS(stint::damage_error, "a.bin has been removed", data.read({0}));
}

TEST_CASE("the identity follows the contents, their order and their cut, not the names") {
  const folder dir;
  for (const char* key : {"a", "copy"}) dir.put(key, std::string(5000, 'a'));
  dir.put("b", std::string(5000, 'b'));
  dir.put("longer", std::string(5001, 'a'));
  const auto of = [&](const std::vector<std::string>& keys, stint::dataset_options options = {4}) {
    return token_dataset{dir.store(), keys, options}.identity();
  };
  CHECK(of({"a", "b"}) == of({"copy", "b"}));
  const auto part = dir.open("a").subset({1, 9});
  CHECK(std::set{of({"a"}), of({"b"}), of({"longer"}), of({"a", "b"}), of({"b", "a"}),
                 of({"a"}, {5}), of({"a"}, {4, 1}), part.identity(),
                 data_loader{part, 1}.identity(), data_loader{part, 2}.identity()}
            .size() == 10);
}

TEST_CASE("a cursor resumes only in the order that it was saved in, unless that is allowed") {
  const folder dir;
  stint::sampler saved{100, 1};
  stint::state state;
  saved.add_to(state, "order");
  saved.next(7, {});
  dir.save(state);
  const auto resume = [&](stint::sampler order, std::vector<std::string> allowed = {}) {
    stint::state mine;
    order.add_to(mine, "order");
    dir.restore(mine, std::move(allowed));
    return order.cursor();
  };
  CHECK(resume({100, 1}) == 7);
  CHECK_FAILS(config_error, "its order.seed is 1, not 2", resume({100, 2}));
  CHECK_FAILS(config_error, "--allow-change order.samples,order.seed", resume({99, 2}));
  CHECK_FAILS(config_error, "order.samples is 100, not 99", resume({99, 2}, {"order.seed"}));
  CHECK(resume({100, 2}, {"*.seed"}) == 7);
  CHECK(resume({99, 2}, {"order"}) == 7);
}

TEST_CASE("a resume notices an edit far into the files, and not a new name") {
  const folder dir;
  const std::string small(20'000, 'a');
  const std::string large(std::size_t{3} << 20U, 'b');
  const auto resume = [&](const std::string& first, const std::string& second) {
    dir.put("copy/1", first);
    dir.put("copy/2", second);
    trainer rank{dir.open("copy/*")};
    dir.restore(rank.state);
  };
  dir.put("data/a", small);
  dir.put("data/b", large);
  trainer saved{dir.open("data/*")};
  dir.save(saved.state);
  const auto edited = [](std::string text, std::size_t at, std::size_t count) {
    return text.replace(at, count, count, '!');
  };
  CHECK_NOTHROW(resume(small, large));
  const char* refusal = "its data.cursor.tokens is";
  CHECK_FAILS(config_error, refusal, resume(edited(small, 12'345, 1), large));
  CHECK_FAILS(config_error, refusal, resume(small, edited(large, large.size() - 1, 1)));
  CHECK_FAILS(config_error, refusal, resume(small, edited(large, 1'000'000, 1)));
}

TEST_CASE("guarding the data takes 256 reads for a terabyte, and one for each small file") {
  const folder dir;
  for (int i = 0; i < 200; ++i) dir.put("many/" + std::to_string(i), std::string(5000, 'a'));
  dir.put("huge", std::string(5000, 'a'));
  std::filesystem::resize_file(dir.path("huge"), std::uint64_t{1} << 40U);  // It is sparse.
  for (const auto& [files, reads] : {std::pair{"many/*", 200}, {"huge", 256}}) {
    const watched_store watched{dir.store()};
    const token_dataset data{watched, {files}, {4}};
    const int to_open = watched.control->reads;
    const trainer rank{data};
    CHECK(watched.control->reads - to_open == reads);
  }
}

TEST_CASE(
    "a sampler stays part of the state when it is moved or assigned to, and a copy does not") {
  stint::state state;
  auto& contents = stint::detail::state_access::of(state);
  const auto committed = [&] {
    contents.remember_small_values();
    std::int64_t cursor = 0;
    std::memcpy(&cursor, contents.blocks.all()[0].data, sizeof cursor);
    return cursor;
  };
  std::vector<stint::sampler> orders{{100, 1}};
  orders[0].add_to(state);
  orders.reserve(100);
  orders[0].next(3, {});
  stint::sampler{orders[0]}.next(50, {});
  CHECK(committed() == 3);
  stint::sampler member{1, 1};
  member = std::move(orders[0]);
  orders.clear();
  member.next(4, {});
  CHECK(committed() == 7);
  member = stint::sampler{100, 2};
  member.next(2, {});
  CHECK(committed() == 2);
}

TEST_CASE("a subset numbers its samples from 0") {
  const folder dir;
  dir.put("a.bin", packed(counting(0, 100), 2));
  const auto part = dir.open("a.bin").subset({10, 20}).subset({2, 5});
  CHECK(part.samples() == 3);
  CHECK(part.read({0}).inputs == counting(48, 4));
  CHECK_FAILS(config_error, "not within", part.subset({0, 4}));
}

TEST_CASE("opening reads each of many shards once") {
  const folder dir;
  for (int i = 0; i < 1000; ++i) dir.put(std::to_string(1000 + i) + ".bin", llmc(counting(i, 5)));
  const watched_store watched{dir.store()};
  const token_dataset data{watched, {"*.bin"}, {4}};
  CHECK(watched.control->reads == 1000);
  CHECK(data.read({999}).inputs == counting(999, 4));
}

TEST_CASE("each sample comes once a pass, through failed steps and any change of ranks or batch") {
  for (unsigned seed = 0; seed < 60; ++seed) {
    CAPTURE(seed);
    std::mt19937 random{seed};
    const random_corpus corpus{random};
    const auto data = corpus.open("?.bin", corpus.options);
    REQUIRE(data.samples() == corpus.starts.size());
    std::list<trainer> ranks;
    const auto contents = [](trainer& rank) {
      return &stint::detail::state_access::of(rank.state);
    };
    ranks.emplace_back(data);
    std::int64_t batch = 3;
    indices dealt;
    while (dealt.size() < 3 * data.samples()) {
      if (random() % 4 == 0) batch = static_cast<std::int64_t>(random() % 12) + 1;
      if (random() % 4 == 0 && ranks.size() > 1) ranks.pop_front();
      while (random() % 5 == 0) {  // A newcomer is healed from a peer.
        auto* healed = contents(ranks.emplace_back(data, static_cast<int>(random() % 4)));
        std::memcpy(healed->blocks.all()[0].data, contents(ranks.front())->blocks.all()[0].data, 8);
        healed->recall_small_values();
      }
      const bool commits = random() % 4 != 0;
      for (stint::position place{0, static_cast<int>(ranks.size())}; auto& rank : ranks) {
        const auto rows = rank.loader.next(batch, place);
        ++place.index;
        corpus.check(rows);
        if (commits) dealt.insert(dealt.end(), rows.samples.begin(), rows.samples.end());
        commits ? contents(rank)->remember_small_values() : contents(rank)->recall_small_values();
      }
    }
    check_passes(dealt, data.samples());
  }
}

TEST_CASE("4 ranks resume as 2, and 2 as 4, and each sample is used once") {
  const folder dir;
  dir.put("a.bin", packed(counting(0, 4 * 90 + 1), 2));
  const auto data = dir.open("a.bin");
  indices dealt;
  for (std::int64_t start = 1; const int size : {4, 2, 4}) {
    std::list<trainer> ranks;
    while (std::ssize(ranks) < size) {
      stint::checkpointer<stint::cpu>{dir.store()}.restore(ranks.emplace_back(data).state);
    }
    for (int step = 1; step <= 4; ++step) {  // The fourth comes after the save, and is lost.
      for (int index = 0; auto& rank : ranks) {
        const stint::mesh place{index++, size};
        const auto rows = rank.loader.next(10, place.along("data"));
        if (step <= 3) dealt.insert(dealt.end(), rows.samples.begin(), rows.samples.end());
        if (step != 3) continue;
        stint::cpu::stream stream;
        stint::checkpointer<stint::cpu> checkpoints{dir.store()};
        checkpoints.save(rank.state, place, {start, 3 * start}, stream);
        checkpoints.flush();
      }
    }
    ++start;
  }
  check_passes(dealt, 90);
}

TEST_CASE("a commit that fails does not move the data position") {
  const folder dir;
  dir.put("a.bin", packed(counting(0, 1000), 2));
  trainer rank{dir.open("a.bin")};
  stint::options setup;
  setup.run_dir = dir.path("run");
  stint::job<stint::host> job{setup};
  stint::cpu::stream stream;
  tokens of_failed_step;
  {
    auto gen = job.join().value();
    gen.restore(rank.state);
    rank.loader.next(5, {});
    gen.commit(stream, [] {});
    of_failed_step = rank.loader.next(5, {}).inputs;
    const auto broken = gen.watch({"a link", [] { return "down"; }, [] {}});
    CHECK_THROWS_AS(gen.commit(stream, [] {}), stint::regroup);
  }
  auto gen = job.join().value();
  gen.restore(rank.state);
  CHECK(rank.loader.cursor() == 5);
  CHECK(rank.loader.next(5, {}).inputs == of_failed_step);
}

TEST_CASE("batches are read ahead, and a store that fails leaves the cursor where it was") {
  const folder dir;
  dir.put("a.bin", packed(counting(0, 1000), 2));
  const watched_store watched{dir.store()};
  data_loader loader{{watched, {"a.bin"}, {4}}, 7};
  data_loader expected{dir.open("a.bin"), 7, 0};
  const auto check_next = [&] { CHECK(loader.next(5, {}).inputs == expected.next(5, {}).inputs); };
  check_next();
  watched.control->await_reads(1 + 3 * 5);
  watched.control->set(behavior::fails);
  check_next();
  check_next();
  CHECK_FAILS(stint::storage_error, "503 from the store", loader.next(5, {}));
  CHECK(loader.cursor() == 15);
  watched.control->set(behavior::answers);
  check_next();
}

TEST_CASE("a store that stalls is given up on, and reading goes on when it answers again") {
  const folder dir;
  dir.put("a.bin", packed(counting(0, 1000), 2));
  const watched_store watched{dir.store()};
  const stint::detail::scope_exit release{[control = watched.control] {
    const std::scoped_lock lock{control->mutex};
    control->released = true;
    control->changed.notify_all();
  }};
  // A loaded machine can miss so short a timeout while the store is answering.
  const auto patiently = [](auto action) {
    for (int tries = 0; tries < 100; ++tries) {
      if (test::message_of<stint::storage_error>(action) == "nothing was thrown") return;
    }
    FAIL("the store's answers never arrived");
  };
  const stint::dataset_options options{.context = 4, .threads = 2, .timeout = stint::seconds{0.2}};
  std::optional<data_loader> loader;
  patiently([&] { loader.emplace(token_dataset{watched, {"a.bin"}, options}, 7); });
  watched.control->set(behavior::stalls);
  const auto complaint = "has not answered for 0.2 s while reading " + dir.path("a.bin");
  CHECK_FAILS(stint::storage_error, complaint.c_str(), loader->next(5, {}));
  CHECK_FAILS(stint::storage_error, complaint.c_str(), token_dataset(watched, {"a.bin"}, options));
  watched.control->set(behavior::answers);
  const auto expected = data_loader{dir.open("a.bin"), 7}.next(5, {}).inputs;
  patiently([&] { CHECK(loader->next(5, {}).inputs == expected); });
}

TEST_CASE("a negative batch is refused, and leaves the cursor where it is") {
  stint::sampler order{100, 1};
  order.next(8, {});
  CHECK_FAILS(stint::config_error, "cannot have -3 samples", order.next(-3, {}));
  CHECK(order.cursor() == 8);
}

TEST_SUITE_END();
