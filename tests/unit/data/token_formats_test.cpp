#include <random>

#include "token_files.hpp"

using namespace test::data;
using stint::document_marks;
using stint::token_format;

namespace {

std::string npy(const std::string& type, const std::string& shape,
                const std::string& order = "False") {
  auto text = "{'descr': '" + type + "', 'fortran_order': " + order + ", 'shape': " + shape + ", }";
  text.resize(117, ' ');
  return std::string{"\x93NUMPY\x01\x00\x76\x00", 10} + text + "\n";
}

}  // namespace

TEST_SUITE_BEGIN("token_formats");

TEST_CASE("Megatron's index gives the width of the tokens, by whichever name the files go") {
  const folder dir;
  // The low halves of these would pass for 16-bit tokens.
  dir.put("wide.bin", packed(counting(70'000, 9), 4));
  dir.put("wide.idx", megatron_index({4, 5}, 4, 4));
  for (const auto* key : {"wide.bin", "wide", "wide*"})
    CHECK(dir.open(key).read({1}).targets == counting(70'005, 4));
  CHECK_FAILS(config_error, "says that its tokens have 32 bits, but the format has 16",
              dir.open("wide.bin", {.context = 4, .format = token_format::uint16}));
  CHECK_FAILS(config_error, "Megatron's index, not the .bin", dir.open("wide.idx"));
}

TEST_CASE("an index does not change the identity of files that were read without it") {
  const folder dir;
  dir.put("a.bin", packed(counting(300, 9), 2));
  const auto before = dir.open("a.bin").identity();
  dir.put("a.idx", megatron_index({9}, 8, 2));
  CHECK(dir.open("a.bin").identity() == before);
}

TEST_CASE("an index that does not fit its file is refused, whatever the format") {
  const folder dir;
  dir.put("a.bin", packed(counting(300, 9), 2));
  const auto good = megatron_index({4, 5}, 8, 2);
  const stint::dataset_options as_uint16{.context = 4, .format = token_format::uint16};
  for (const auto& [index, cause] : std::vector<std::array<std::string, 2>>{
           {megatron_index({4, 6}, 8, 2), "describes 20 bytes, but the file has 18"},
           {megatron_index({4, 5}, 7, 4), "gives the type 7"},
           {megatron_index({}, 8, 2), "is empty or cut short"},
           {good.substr(0, good.size() - 1), "is empty or cut short"},
           {good.substr(0, 20), "is cut short"}}) {
    dir.put("a.idx", index);
    CHECK_FAILS(config_error, cause.c_str(), dir.open("a.bin"));
    CHECK_FAILS(config_error, cause.c_str(), dir.open("a.bin", as_uint16));
  }
  dir.put("a.idx", good);
  CHECK_FAILS(config_error, "the format is llmc",
              dir.open("a.bin", {.context = 4, .format = token_format::llmc}));

  dir.put("a.idx", "TNTIDX");  // Another program's.
  CHECK_FAILS(config_error, "is not Megatron's", dir.open("a.bin"));
  CHECK(dir.open("a.bin", as_uint16).samples() == 2);
}

TEST_CASE("a NumPy header gives the width, and a .npy without one needs the format") {
  const folder dir;
  const auto values = counting(70'000, 10);
  dir.put("saved.npy", npy("<u4", "(10,)") + packed(values, 4));
  dir.put("rows.npy", npy("<i4", "(2, 5)") + packed(values, 4));
  dir.put("bare.npy", packed(values, 4));
  const stint::dataset_options wide{.context = 4, .format = token_format::uint32};
  CHECK(dir.open("saved.npy").read({0}).inputs == counting(70'000, 4));
  CHECK(dir.open("*.npy", wide).read({1, 3, 5}).inputs ==
        dir.open("saved.npy").read({1, 1, 1}).inputs);
  CHECK_FAILS(config_error, "set the format to uint16 or uint32", dir.open("bare.npy"));

  for (const auto& [header, cause] :
       std::vector<std::array<std::string, 2>>{{npy("<f4", "(10,)"), "a NumPy array of '<f4'"},
                                               {npy(">u4", "(10,)"), "a NumPy array of '>u4'"},
                                               {npy("<u4", "(11,)"), "which announces 44"},
                                               {npy("<u4", "(2, 5)", "True"), "Fortran's order"},
                                               {npy("<u4", "(10,)").substr(0, 20), "cut short"}}) {
    dir.put("bad.npy", header + packed(values, 4));
    CHECK_FAILS(config_error, cause.c_str(), dir.open("bad.npy"));
  }
}

TEST_CASE("a token marks the end or the start of a document") {
  const folder dir;
  dir.put("a.txt", "ab.c.de..fghi");
  const auto starts = [&](document_marks marks) {
    const stint::dataset_options options{.context = 4, .documents = marks, .document_token = '.'};
    return dir.open("a.txt", options).read({0, 1, 2}).document_starts;
  };
  CHECK(starts(document_marks::end_token) == tokens{0, 3, 4, 5, 8, 9, 12});
  CHECK(starts(document_marks::start_token) == tokens{0, 2, 4, 7, 8, 12});
  CHECK(dir.open("a.txt").read({0}).document_starts.empty());
  CHECK_FAILS(config_error, "document_token is 46", starts(document_marks::none));
  CHECK_FAILS(config_error, "has no index",
              dir.open("a.txt", {.context = 4, .documents = document_marks::index}));
}

TEST_CASE("Megatron's index gives the documents that their end tokens do, however skewed") {
  const folder dir;
  std::mt19937 random{1};
  tokens lengths;
  tokens values;
  for (int i = 0; i < 30'000; ++i) {
    const auto later_most = i % 1000 == 0 ? 50'000U : 40U;
    const auto most = i < 20'000 ? 3U : later_most;
    lengths.push_back(static_cast<std::int32_t>(random() % most));  // Some are empty.
    values.insert(values.end(), std::size_t(lengths.back()), 1);
    if (lengths.back() > 0) values.back() = 0;
  }
  dir.put("a.bin", packed(values, 2));
  dir.put("a.idx", megatron_index(lengths, 8, 2));
  for (const std::int64_t context : {257, 5000}) {
    const auto by_index = dir.open("a", {.context = context, .documents = document_marks::index});
    const auto by_token = dir.open(
        "a", {.context = context, .documents = document_marks::end_token, .document_token = 0});
    indices all(by_index.samples());
    std::iota(all.begin(), all.end(), 0);
    const auto starts = by_index.read(all).document_starts;
    CHECK(starts.size() > 20'000);
    CHECK(starts == by_token.read(all).document_starts);
  }
}

TEST_SUITE_END();
