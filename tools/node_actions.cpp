// `stint drain` and `stint cordon`: take a faulty node away from its scheduler.
#include <fmt/core.h>

#include <algorithm>
#include <memory>
#include <optional>
#include <string>

#include <stint/core/printable.hpp>
#include <stint/core/within_cap.hpp>

#include "commands.hpp"
#include "json_output.hpp"
#include "nodes/kubernetes_node.hpp"
#include "nodes/slurm_node.hpp"

namespace {

struct node_arguments {
  std::string node;
  std::string reason = "found sick";
  std::optional<int> most;
  bool as_json = false;
};

/// Takes a node out of its scheduler's use, unless too many are out that stint has taken.
template <class Node>
void withdraw(const node_arguments& given) {
  if (given.node.empty()) throw stint::config_error{"no node is named; see --help"};
  const Node node{given.node};
  const auto reason = stint::printable(given.reason).substr(0, 200);
  const bool was_out = node.is_withdrawn();
  const int most = given.most.value_or(std::max(1, node.cluster_size() / 20));
  if (!was_out && !stint::change_within_cap(
                      most, [&] { return node.withdrawn_by_stint(); },
                      [&] { node.withdraw(reason); }, [&] { node.restore(); })) {
    throw stint::error{fmt::format("{} is not {}, since stint takes out at most {}; see --max",
                                   given.node, Node::state, most)};
  }
  if (given.as_json) {
    print_json({{"node", given.node}, {"changed", !was_out}});
  } else {
    fmt::print("{} is {}{}\n", given.node, Node::state, was_out ? " already" : "");
  }
}

template <class Node>
void add_command(CLI::App& app, const char* name, const char* help, const char* variable) {
  auto* command = app.add_subcommand(name, help);
  const auto given = std::make_shared<node_arguments>();
  command->add_option("NODE", given->node, "Its name")->envname(variable);
  command->add_option("--reason", given->reason, "For its operators")->envname("STINT_SICK_REASON");
  command
      ->add_option_function<int>(
          "--max", [given](int most) { given->most = most; },
          "The most that stint may have taken out [a twentieth of the cluster, and at least 1]")
      ->check(CLI::Range(0, 1 << 30));
  command->add_flag("--json", given->as_json, "Print one JSON value");
  command->callback([given] { withdraw<Node>(*given); });
}

}  // namespace

void add_node_commands(CLI::App& app) {
  add_command<slurm_node>(app, "drain", "Drain a sick node in Slurm", "STINT_SICK_HOST");
  add_command<kubernetes_node>(app, "cordon", "Cordon a sick Node in Kubernetes",
                               "STINT_SICK_NODE");
}
