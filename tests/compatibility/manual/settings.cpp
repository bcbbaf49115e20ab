// Frozen: prints settings as `FIELD=VALUE`, to show what release 0.1's flags, variables and
// defaults come to. It opens no store. Its argument is the first word of the fields that it prints.
#include <concepts>
#include <iostream>
#include <map>
#include <sstream>
#include <stint/checkpoint/checkpointer.hpp>
#include <stint/data/token_dataset.hpp>
#include <stint/job/options.hpp>
#include <stint/launch/guarded_main.hpp>
#include <stint/store/cached.hpp>
#include <stint/store/etcd.hpp>
#include <stint/store/s3.hpp>
#include <stint/topology/discovery.hpp>
#include <string>
#include <vector>

/// Compiles only if the field is of exactly that type.
#define SHOW(type, field) show<type>(#field, field)

namespace {

using std::int64_t;
using std::string;
using stint::seconds;
using texts = std::vector<string>;
using renames = std::map<string, string>;

// Each of these spells a value as its variable does.

string text_of(const auto& value) { return (std::ostringstream{} << value).str(); }

string text_of(seconds time) { return text_of(time.count()); }

string text_of(const texts& items) {
  string list;
  for (const auto& each : items) list += (list.empty() ? "" : ",") + each;
  return list;
}

string text_of(const renames& names) {
  texts pairs;
  for (const auto& [from, to] : names) pairs.push_back(from + '=' + to);
  return text_of(pairs);
}

string text_of(stint::rank_order order) {
  using enum stint::rank_order;
  return std::map{std::pair{topology, "topology"}, {hostname, "hostname"}}.at(order);
}

string text_of(stint::check_depth depth) {
  using enum stint::check_depth;
  return std::map{std::pair{none, "none"}, {quick, "quick"}, {full, "full"}}.at(depth);
}

string text_of(stint::s3_addressing style) {
  using enum stint::s3_addressing;
  return std::map{std::pair{automatic, "auto"}, {virtual_hosted, "virtual"}, {path, "path"}}.at(
      style);
}

template <class T>
void show(const string& field, const std::same_as<T> auto& value) {
  std::cout << field + '=' + text_of(value) + '\n';
}

void show_options() {
  const auto options = stint::options::from_environment();
  SHOW(string, options.run_dir);
  SHOW(string, options.checkpoint_dir);
  SHOW(int, options.ranks);
  SHOW(int, options.min_ranks);
  SHOW(int, options.spares);
  SHOW(stint::rank_order, options.placement);
  SHOW(string, options.confine);
  SHOW(bool, options.bind);
  SHOW(bool, options.tune_nccl);
  SHOW(seconds, options.heartbeat_timeout);
  SHOW(seconds, options.hang_timeout);
  SHOW(double, options.hang_factor);
  SHOW(seconds, options.min_hang_timeout);
  SHOW(bool, options.restart_processes);
  SHOW(bool, options.snapshots);
  SHOW(int64_t, options.snapshot_every);
  SHOW(int64_t, options.replicate_every);
  SHOW(int64_t, options.max_lost_steps);
  SHOW(string, options.snapshot_memory);
  SHOW(string, options.rendezvous);
  SHOW(string, options.secret_file);
  SHOW(seconds, options.abort_timeout);
  SHOW(seconds, options.join_timeout);
  SHOW(seconds, options.regroup_timeout);
  SHOW(int, options.fan_out);
  SHOW(int64_t, options.checkpoint_every);
  SHOW(bool, options.tune_checkpoints);
  SHOW(seconds, options.expected_mtbf);
  SHOW(int, options.keep_checkpoints);
  SHOW(int64_t, options.keep_every);
  SHOW(bool, options.checkpoint_at_finish);
  SHOW(bool, options.resize_communicators);
  SHOW(bool, options.grow_communicators);
  SHOW(string, options.address);
  SHOW(string, options.host);
  SHOW(string, options.node);
  SHOW(bool, options.handle_signals);
  SHOW(double, options.end_time);
  SHOW(seconds, options.stop_margin);
  SHOW(int, options.local_rank);
  SHOW(int, options.local_size);
  SHOW(string, options.launch_id);
  SHOW(bool, options.notices);
  SHOW(bool, options.dump_stacks);
  SHOW(texts, options.allow.fingerprint);
  SHOW(texts, options.allow.new_tensors);
  SHOW(texts, options.allow.dropped_tensors);
  SHOW(renames, options.allow.renamed);
  SHOW(stint::check_depth, options.health.checks.depth);
  SHOW(string, options.health.checks.expect);
  SHOW(string, options.health.checks.kernel_log);
  SHOW(string, options.health.checks.infiniband_sysfs);
  SHOW(seconds, options.health.monitor_interval);
  SHOW(double, options.health.straggler_factor);
  SHOW(bool, options.health.compare_replicas);
  SHOW(int64_t, options.health.compare_every);
  SHOW(int, options.health.max_quarantined);
  SHOW(string, options.health.on_quarantine);
}

/// It needs keys in the environment, so that the credentials come from no server.
void show_s3() {
  const auto s3 = stint::s3_options::from_environment();
  SHOW(string, s3.endpoint);
  SHOW(string, s3.region);
  SHOW(stint::s3_addressing, s3.addressing);
  SHOW(string, s3.ca_file);
  SHOW(string, s3.encryption);
  SHOW(string, s3.kms_key);
  SHOW(bool, s3.sign_payloads);
  show<std::size_t>("s3.part_mib", s3.part_bytes >> 20U);
  SHOW(int, s3.connections);
  SHOW(seconds, s3.timeout);
  show<bool>("s3.is_anonymous", !s3.credentials);
  if (!s3.credentials) return;
  SHOW(string, s3.credentials().key_id);
  SHOW(string, s3.credentials().secret);
  SHOW(string, s3.credentials().session_token);
}

void show_etcd() {
  const auto etcd = stint::etcd_options::from_environment();
  SHOW(string, etcd.ca_file);
  SHOW(string, etcd.certificate_file);
  SHOW(string, etcd.key_file);
  SHOW(seconds, etcd.timeout);
}

void show_host() {
  const auto host = stint::topology::discover();
  SHOW(string, host.name);
  SHOW(string, host.where.nvlink_domain);
  SHOW(texts, host.where.switches);
}

void show_parts() {
  const struct {
    stint::checkpointer_options checkpointer;
    stint::dataset_options dataset;
    stint::cache_options cache;
  } parts;
  SHOW(int, parts.checkpointer.keep);
  SHOW(int64_t, parts.checkpointer.keep_every);
  show<bool>("parts.dataset.is_automatic", parts.dataset.format == stint::token_format::automatic);
  SHOW(std::int32_t, parts.dataset.vocabulary);
  SHOW(int, parts.dataset.threads);
  SHOW(seconds, parts.dataset.timeout);
  SHOW(std::uint64_t, parts.cache.capacity);
  SHOW(std::size_t, parts.cache.block_bytes);
  SHOW(std::uint64_t, parts.cache.smallest);
  SHOW(seconds, parts.cache.patience);
}

}  // namespace

int main(int argc, char** argv) {
  const std::map<string, void (*)()> groups{{"options", show_options},
                                            {"s3", show_s3},
                                            {"etcd", show_etcd},
                                            {"host", show_host},
                                            {"parts", show_parts}};
  return stint::guarded_main([&] { groups.at(texts(argv, argv + argc).at(1))(); });
}
