#include <set>

#include "topology_files_support.hpp"

using namespace stint::topology;
using namespace test;

TEST_SUITE_BEGIN("hostlist");

TEST_CASE("a hostlist has several brackets, commas within them, widths and suffixes") {
  CHECK(expand_hostlist("a,r[1-2]n[09-10,3]-ib b") ==
        names{"a", "r1n09-ib", "r1n10-ib", "r1n3-ib", "r2n09-ib", "r2n10-ib", "r2n3-ib", "b"});
  CHECK(expand_hostlist("n[9-10],,[7]") == names{"n9", "n10", "7"});
  CHECK(expand_hostlist("").empty());
  CHECK(compress_hostlist({"n10", "n9", "n007", "login", "n9"}) == "login,n[9-10,007]");
  CHECK(compress_hostlist(expand_hostlist("r[01-08]-t[01-18]")) == "r[01-08]-t[01-18]");
  CHECK_REFUSED("runs backwards", expand_hostlist("n[3-1]"));
  CHECK_REFUSED("a [ without a ]", expand_hostlist("n[1-3"));
  CHECK_REFUSED("a ] without a [", expand_hostlist("n1]"));
  for (const char* list :
       {"n[]", "n[1,]", "n[a-c]", "n[[1]]", "n[1-2-3]", "n[1234567890123456789]"}) {
    CHECK_REFUSED("where a number", expand_hostlist(list));
  }
}

TEST_CASE("a compressed hostlist expands to the same names") {
  for (unsigned seed = 0; seed < 300; ++seed) {
    CAPTURE(seed);
    dice roll{std::mt19937{seed}};
    std::set<std::string> wanted;
    for (int left = roll.below(60); left > 0; --left) {
      std::string name;
      for (int size = 1 + roll.below(seed % 10 == 0 ? 30 : 5); size > 0; --size) {
        name += std::string_view{"00119n-"}.at(roll.index(7));
      }
      wanted.insert(name);
    }
    auto found = expand_hostlist(compress_hostlist({wanted.begin(), wanted.end()}));
    std::ranges::sort(found);
    CHECK(found == names{wanted.begin(), wanted.end()});
  }
}

TEST_SUITE_END();
