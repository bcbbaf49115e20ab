// How a run's events are put together into incidents.
#include <stint/core/detail/text.hpp>

#include "metrics/scripted_log.hpp"

using doctest::Approx;
using test::scripted_log;
using lines = std::vector<std::string>;

namespace {

/// It also checks that the last five are the same when they are read from a summary.
std::vector<stint::incident> incidents_in(scripted_log& log) {
  stint::detail::update_summary(log.store(), {});
  auto all = stint::replay_run(log.store()).incidents;
  const auto latest = all.end() - std::min<std::ptrdiff_t>(5, std::ssize(all));
  CHECK(stint::read_progress(log.store()).incidents == std::vector(latest, all.end()));
  return all;
}

stint::incident only_incident_in(scripted_log& log) {
  const auto all = incidents_in(log);
  REQUIRE(all.size() == 1);
  return all[0];
}

bool mentions(const lines& some, const char* words) {
  return stint::detail::contains(stint::detail::joined_by("\n", some), words);
}

void log_crash(scripted_log& log, int pid, const char* host) {
  log.log(
      "stint.crash",
      {{"host", host}, {"pid", std::int64_t{pid}}, {"signal", "SIGSEGV"}, {"path", "crashes/1"}});
  log.events.back().generation = 0;
}

}  // namespace

TEST_SUITE_BEGIN("incidents");

TEST_CASE(
    "a crash, its fault and the recovery are one incident, which costs what the ledger says") {
  scripted_log log;
  log.train(10);
  log_crash(log, 13, "b");
  log.lose(3);
  CHECK(mentions(only_incident_in(log).to_do, "has not trained since"));
  log.regroup(3, 8, "snapshot");
  log.train(4);
  CHECK(mentions(only_incident_in(log).to_do, "has 3 of its 4 ranks"));
  log.regroup(4, log.step);
  log.train(50);

  const auto told = only_incident_in(log);
  CHECK(told.kind == "fault");
  CHECK(told.what == "process died: rank 3 (pid 13)");
  CHECK(told.hosts == lines{"b"});
  CHECK(told.evidence == lines{"process 13 on b was killed by SIGSEGV", "its record is crashes/1"});
  CHECK(told.actions == lines{"went on from step 8 on 3 of 4 ranks, with state from snapshot",
                              "went on from step 12 on 4 of 4 ranks, with state from peers"});
  CHECK(told.to_do == lines{"Read the record with `stint crashes DIR`, and mend the cause."});
  CHECK(told.repeated_steps == 2);
  // Detection, two regroupings with their restores, two steps again, and four with a rank missing.
  CHECK(told.lost_seconds == Approx(0.5 + 4 + 2 + 1));
  const auto run = log.summary();
  CHECK(told.lost == Approx(run.allocated - run.productive - run.badput.at("startup")));
}

TEST_CASE("faults in a row share the loss between them") {
  scripted_log log;
  for (int ranks = 3; ranks > 0; --ranks) {
    log.train(4);
    log.lose(ranks);
    log.regroup(ranks, log.step);
  }
  log.train(4);
  const auto all = incidents_in(log);
  REQUIRE(all.size() == 3);
  for (std::size_t i = 0; i < 3; ++i) {
    CHECK(all[i].lost_seconds == Approx(2.5 + static_cast<double>(i + 1)));
    CHECK(all[i].to_do.empty() == (i < 2));
  }
}

TEST_CASE("an eviction is told from its finding to its quarantine, until that is lifted") {
  scripted_log log;
  log.train(10);
  const auto* node = "b; reboot";
  log.log("finding", {{"host", "b"},
                      {"rank", 2.0},
                      {"check", "xid"},
                      {"evidence", "Xid 79"},
                      {"remedy", "evict"}});
  log.log("quarantine", {{"host", "b"}, {"node", node}, {"status", "done"}});
  log.log("action", {{"node", node}, {"command", "--on-quarantine"}, {"status", "status 1"}});
  log.log("departure", {{"step", log.step}, {"cause", "ranks leave 'b'"}});
  log.log("fatal", {{"host", "b"}, {"pid", 12.0}, {"cause", "xid: Xid 79"}});
  log.regroup(4, log.step);
  log.train(30);
  const auto told = only_incident_in(log);
  CHECK(told.what == "the check 'xid' has failed on b");
  CHECK(mentions(told.evidence, "rank 2: Xid 79"));
  CHECK(mentions(told.actions, "put b; reboot in quarantine"));
  CHECK(mentions(told.to_do, "stint ctl DIR unquarantine 'b; reboot'"));
  CHECK(mentions(told.to_do, "out of the cluster's service"));
  CHECK(told.lost_seconds == Approx(2));

  log.log("command", {{"name", "unquarantine"}, {"host", node}});
  CHECK(!mentions(incidents_in(log).at(0).to_do, "unquarantine"));
}

TEST_CASE("a finding names the hosts of a slow link, which needs a person while it lasts") {
  scripted_log log;
  log.train(97);
  log.train(48, {0.8, 0.02, 1.18});
  log.log("finding", {{"host", "a"},
                      {"peer", "b"},
                      {"check", "link"},
                      {"evidence", "1 Gbit/s"},
                      {"remedy", "ignore"}});
  log.train(48, {0.8, 0.02, 1.18});
  const auto told = only_incident_in(log);
  CHECK(told.what == "steps 98 to 193 were slow, by 100%");
  CHECK(told.hosts == lines{"a", "b"});
  CHECK(mentions(told.evidence, "link between a and b: 1 Gbit/s"));
  CHECK(told.lost_seconds == Approx(96));
  CHECK(mentions(told.to_do, "still slow"));
  log.train(32);
  CHECK(!mentions(only_incident_in(log).to_do, "still slow"));
}

TEST_CASE("a rollback of a stopped run costs the steps that it abandons") {
  scripted_log log;
  log.train(30);
  log.log("finish");
  log.now += 100;
  log.log("command", {{"name", "rollback"}, {"step", 10.0}, {"by", "me"}});
  const auto told = only_incident_in(log);
  CHECK(told.repeated_steps == 20);
  CHECK(told.lost_seconds == Approx(20));
}

TEST_CASE("the same trouble on many hosts is one short incident, and hides no fault") {
  scripted_log log;
  log.train(10);
  log.lose(1);
  log.regroup(4, log.step);
  log.train(5);
  for (int i = 0; i < 300; ++i) log_crash(log, 7, ("host" + std::to_string(i)).c_str());
  log.train(50);
  const auto all = stint::replay_run(log.store()).incidents;
  REQUIRE(all.size() == 2);
  CHECK(all[1].hosts.size() == 8);
  CHECK(all[1].evidence.size() <= 10);
  CHECK(mentions(all[1].evidence, "292 more hosts"));
  stint::detail::update_summary(log.store(), {});
  CHECK(stint::read_progress(log.store()).incidents.at(0) == all[0]);
}

TEST_CASE("the summary has the last incidents of a run with many") {
  scripted_log log;
  for (int i = 0; i < 100; ++i) {
    log.train(3);
    log_crash(log, 11, "a");
    log.lose(1);
    log.regroup(3, log.step);
    log.train(2);
    log.regroup(4, log.step);
  }
  log.train(30);
  const auto all = incidents_in(log);
  CHECK(all.size() == 100);
  CHECK(std::ranges::all_of(all,
                            [](const auto& each) { return mentions(each.evidence, "SIGSEGV"); }));
}

TEST_SUITE_END();
