#include <stint/control/detail/command.hpp>

#include "harness.hpp"

TEST_SUITE_BEGIN("commands");

namespace {

using stint::detail::command_kind;
using stage = stint::detail::command_status::stage;

/// As an operator sends it, here to the rank's own channel. Sending it again asks how it stands.
stint::detail::command_status send(const test::component_host& host, stint::detail::command given) {
  given.id = 7;
  given.lease = 600;
  auto& rpc = host.job->rpc;
  stint::detail::rpc_channel sender{1, "127.0.0.1", host.job->secret,
                                    [](const auto&, const auto&) {}};
  return stint::detail::unpack<stint::detail::command_status>(sender.ask(
      rpc.self(), stint::detail::rpc_service::commands, pack(given), stint::seconds{60}));
}

}  // namespace

TEST_CASE("a stop that one rank is sent stops all at the same step") {
  test::on_hosts_with(3, stint::components::commands(), [](test::component_host& host, int rank) {
    host.restore(1);
    host.steps(2);
    if (rank == 1) CHECK(send(host, {command_kind::stop}).now == stage::waiting);
    CHECK_FALSE(host.job->is_stopping());
    host.step();
    CHECK(host.job->is_stopping());
    if (rank == 1) CHECK(send(host, {command_kind::stop}).step == 3);
  });
}

TEST_CASE("a save is done once its checkpoint is durable, and is refused without checkpointing") {
  test::on_hosts_with(2, test::both(stint::components::commands(), test::saving_every(0)),
                      [](test::component_host& host, int rank) {
                        host.restore(1);
                        if (rank == 0) send(host, {command_kind::save});
                        host.step();
                        if (rank == 0)
                          CHECK(send(host, {command_kind::save}).now == stage::under_way);
                        CHECK(test::saved_steps(host) == std::vector<std::int64_t>{1});
                        host.step();
                        if (rank == 0) CHECK(send(host, {command_kind::save}).now == stage::done);
                      });
  test::on_hosts_with(1, stint::components::commands(), [](test::component_host& host, int) {
    CHECK(send(host, {command_kind::save}).cause == "the job has no checkpointing component");
  });
}

TEST_CASE("a rollback abandons the later steps, and one without a checkpoint changes nothing") {
  test::on_hosts_with(2, test::both(stint::components::commands(), test::saving_every(2)),
                      [](test::component_host& host, int) {
                        auto& commands = *host.job->find<stint::detail::rollback_service>();
                        host.restore(1);
                        host.steps(3);
                        CHECK(commands.roll_back(*host.gen, 1, {}).c_str() ==
                              doctest::Contains{"these steps have: 2"});
                        CHECK_FALSE(host.gen->link->end());
                        CHECK(commands.roll_back(*host.gen, 2, {}).empty());
                        CHECK(host.gen->link->end());
                        CHECK(host.restore(2) == stint::restored_from::checkpoint);
                        CHECK(host.weights[0] == 2);
                      });
}

TEST_SUITE_END();
