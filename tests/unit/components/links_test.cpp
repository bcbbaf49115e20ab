// When links are probed, which paths are measured, and what the measurements mean.
#include <stint/health/detail/links/link_survey.hpp>
#include <stint/health/detail/links/wait_watch.hpp>

#include "harness.hpp"

TEST_SUITE_BEGIN("links");

namespace links_test {

using stint::seconds;
using stint::detail::link_survey;
using stint::detail::wait_watch;
using texts = std::vector<std::string>;

/// One rank on each host. The first `in_first_rack` are in an NVLink domain of their own.
link_survey survey_of(int hosts, int attempt = 0, int in_first_rack = 0) {
  std::vector<stint::detail::process> members(static_cast<std::size_t>(hosts));
  for (int number = 0; auto& each : members) {
    if (in_first_rack > 0) each.where.nvlink_domain = number < in_first_rack ? "one" : "two";
    each.host = std::to_string(number++);
  }
  return {members, stint::mesh{0, hosts}, attempt, 3};
}

/// `rates` has those of some paths, as in {"13", 0} for a dead one between hosts 1 and 3. The rest
/// have 100. Gives each bad link as its suspect, its peer, and `*` if the suspect is to blame.
texts diagnose(link_survey survey, const std::map<std::string, double>& rates,
               const std::string& keep = "0") {
  for (const auto index : survey.doubtful()) {
    const auto path = survey.paths()[index];
    const auto found = rates.find(std::to_string(std::min(path.low, path.high)) +
                                  std::to_string(std::max(path.low, path.high)));
    survey.record(index, found != rates.end() ? found->second : 100);
  }
  texts links;
  for (const auto& each : survey.bad_links(keep)) {
    links.push_back(survey.name_of(each.suspect) + survey.name_of(each.peer) +
                    (each.shared_by > 0 ? "*" : ""));
  }
  return links;
}

TEST_CASE("one bad path blames no host, and the job does without the end that is not to be kept") {
  CHECK(diagnose(survey_of(4), {{"12", 40}}).empty());
  CHECK(diagnose(survey_of(4), {{"12", 10}}) == texts{"21"});
  CHECK(diagnose(survey_of(3), {{"12", 0}}, "2") == texts{"12"});
  CHECK(diagnose(survey_of(6), {{"12", 10}, {"34", 0}}) == texts{"43", "21"});
}

TEST_CASE("a host is to blame if all its paths are bad") {
  CHECK(diagnose(survey_of(4), {{"01", 10}, {"02", 10}, {"03", 10}}) == texts{"01*"});
  CHECK(diagnose(survey_of(3), {{"01", 10}, {"12", 0}}) == texts{"12*"});
  CHECK(diagnose(survey_of(5), {{"12", 0}, {"13", 0}}) == texts{"12"});
}

TEST_CASE("slow paths between racks are no host's fault, whether the racks are known or not") {
  const std::map<std::string, double> across{{"02", 10}, {"03", 10}, {"12", 10}, {"13", 10}};
  CHECK(diagnose(survey_of(4), across).empty());
  CHECK(diagnose(survey_of(4, 0, 3), {{"03", 10}, {"13", 10}, {"23", 10}}).empty());
  CHECK(diagnose(survey_of(3), {{"01", 0}, {"02", 0}, {"12", 0}}).empty());
}

TEST_CASE("a path is as good as its best measurement") {
  auto survey = survey_of(3);
  for (std::size_t index = 0; index < 3; ++index) survey.record(index, index == 0 ? 0 : 100);
  CHECK(survey.doubtful() == std::vector<std::size_t>{0});
  survey.record(0, 90);
  survey.record(0, 0);
  CHECK(survey.doubtful().empty());
}

TEST_CASE("a host measures as many paths in a job of any size, and further attempts reach all") {
  for (const int hosts : {40, 400}) {
    std::map<int, int> measured;
    const auto survey = survey_of(hosts);
    for (const auto& each : survey.paths()) ++measured[each.low];
    for (const auto& [host, count] : measured) CHECK(count == 8);
  }
  std::set<std::pair<int, int>> reached;
  for (int attempt = 0; attempt < 3; ++attempt) {
    const auto survey = survey_of(300, attempt);
    for (const auto& each : survey.paths()) reached.insert(std::minmax(each.low, each.high));
  }
  CHECK(reached.size() == 300 * 299 / 2);
}

/// After how many steps it wants a probe, or 0. A step has 100 ms of compute.
int steps_until_probe(wait_watch& watch, const std::function<double(int step)>& wait_of) {
  for (int step = 1; step <= 1000; ++step) {
    watch.note(seconds{wait_of(step)}, seconds{0.1 + wait_of(step)});
    if (watch.wants_probe()) return step;
  }
  return 0;
}

TEST_CASE("only waits that have risen in every recent step ask for a probe") {
  wait_watch watch;
  CHECK(steps_until_probe(watch, [](int) { return 0.05; }) == 0);
  CHECK(steps_until_probe(watch, [](int step) { return step % 7 == 0 ? 0.05 : 1; }) == 0);
  CHECK(steps_until_probe(watch, [](int) { return 0.01; }) == 0);
  CHECK(steps_until_probe(watch, [](int) { return 0.1; }) == 8);
  CHECK(watch.lost_share() == doctest::Approx(0.45));

  watch.expect_recovery();
  CHECK(steps_until_probe(watch, [](int) { return 0.1; }) == 8);
  watch.accept(seconds{1});
  CHECK(steps_until_probe(watch, [](int) { return 0.1; }) == 0);
  // Ten times the last probe's second must be lost first.
  CHECK(steps_until_probe(watch, [](int) { return 0.4; }) == 7 + 34);
}

TEST_CASE("waits that are long from the start ask for one probe, and claim no loss") {
  wait_watch watch;
  watch.distrust_first_waits();
  CHECK(steps_until_probe(watch, [](int) { return 0.05; }) == 8);
  CHECK(watch.lost_share() == 0);
  watch.accept(seconds{0});
  CHECK(steps_until_probe(watch, [](int) { return 0.05; }) == 0);
}

}  // namespace links_test

TEST_SUITE_END();
