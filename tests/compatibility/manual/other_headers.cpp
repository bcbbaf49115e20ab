// Frozen: the other headers that the manual and the examples of release 0.1 name, and that need no
// component.
#include <stint/checkpoint/catalog.hpp>
#include <stint/checkpoint/checkpointer.hpp>
#include <stint/checkpoint/pretrained.hpp>
#include <stint/comm/collectives.hpp>
#include <stint/comm/communicator.hpp>
#include <stint/comm/fixed_point.hpp>
#include <stint/comm/host.hpp>
#include <stint/comm/store_bootstrap.hpp>
#include <stint/core/box.hpp>
#include <stint/core/config.hpp>
#include <stint/core/environment.hpp>
#include <stint/core/error.hpp>
#include <stint/core/mesh.hpp>
#include <stint/core/state.hpp>
#include <stint/core/time.hpp>
#include <stint/data/data_loader.hpp>
#include <stint/data/token_dataset.hpp>
#include <stint/device/buffer.hpp>
#include <stint/device/cpu.hpp>
#include <stint/device/device.hpp>
#include <stint/elastic/rules.hpp>
#include <stint/health/pairs.hpp>
#include <stint/job/control.hpp>
#include <stint/job/options.hpp>
#include <stint/launch/guarded_main.hpp>
#include <stint/metrics/mfu.hpp>
#include <stint/store/cached.hpp>
#include <stint/store/directory.hpp>
#include <stint/store/encrypted.hpp>
#include <stint/store/open.hpp>
#include <stint/store/store.hpp>
#include <stint/store/wrappers.hpp>
#include <stint/testing/communicator_checks.hpp>
#include <stint/testing/store_checks.hpp>
#include <stint/topology/binding.hpp>
#include <stint/topology/discovery.hpp>
#include <stint/topology/hostlist.hpp>
#include <stint/topology/models.hpp>
#include <stint/topology/placement.hpp>
#include <stint/topology/traffic.hpp>
#include <string>
#include <vector>

#include "gives.hpp"

namespace topology = stint::topology;

using texts = std::vector<std::string>;

STINT_HOST_DEVICE inline std::int64_t encode_in_a_kernel(stint::fixed_point format) {
  return format.encode(1);
}

inline void read_variables() {
  const auto variables = stint::environment::of_process();
  gives<std::optional<std::string>>(variables.text("RUN_DIR"));
  gives<std::optional<int>>(variables.number<int>("RANK"));
  gives<stint::options>(stint::options::from_environment(variables));
}

inline void load_weights(stint::state& state, const stint::any_store& store) {
  const stint::load_options lenient{.stored_name = [](const std::string& name) { return name; },
                                    .allow_missing = true,
                                    .allow_extra = true,
                                    .allow_misshapen = true,
                                    .convert_floats = true};
  stint::load_pretrained(state, store, "gpt2", lenient, stint::cpu{});
  const auto report = stint::load_pretrained(state, store, "gpt2", {.allow_missing = true});
  gives<texts>(report.missing);
  gives<texts>(report.extra);
  gives<texts>(report.misshapen);
  for (const auto& each : stint::list_tensors(store, "gpt2")) {
    gives<std::string>(each.name);
    gives<std::string>(each.type);
    gives<stint::dims>(each.shape);
  }
}

inline void load_data(stint::state& state) {
  stint::dataset_options options{.context = 1024,
                                 .stride = 1,
                                 .format = stint::token_format::automatic,
                                 .vocabulary = 50257,
                                 .threads = 8,
                                 .timeout = stint::seconds{60}};
  for (const auto format :
       {stint::token_format::llmc, stint::token_format::nanogpt, stint::token_format::text}) {
    options.format = format;
  }
  const stint::token_dataset data{stint::directory_store{"fineweb"}, {"train_*.bin"}, options};
  gives<std::uint64_t>(data.samples());
  gives<stint::token_dataset>(data.subset({0, 100}));
  gives<std::string>(data.identity());

  const stint::data_loader further_ahead{data, /*seed=*/1, /*batches_ahead=*/4};
  stint::data_loader loader{data, /*seed=*/1};
  loader.add_to(state);
  loader.add_to(state, "another.cursor");
  const stint::token_batch rows = loader.next(64, stint::position{0, 2});
  gives<std::vector<std::uint64_t>>(rows.samples);
  gives<std::vector<std::int32_t>>(rows.inputs);
  gives<std::vector<std::int32_t>>(rows.targets);
  gives<stint::token_batch>(data.read(loader.dealt_to({1, 2})));
  gives<std::int64_t>(loader.cursor());
  gives<std::string>(loader.identity());
}

static_assert(stint::store<stint::cached_store> && stint::store<stint::encrypted_store>);

inline void wrap_stores(stint::options& options) {
  const stint::any_store inner = stint::open_store("runs/gpt", options.stores);
  stint::cache_options cache{.folder = "/nvme/cache",
                             .capacity = 1 << 30,
                             .block_bytes = 1 << 20,
                             .smallest = 1 << 10,
                             .patience = stint::seconds{30},
                             .revisions = stint::file_revisions(inner)};
  cache.revisions = stint::manifest_revisions(inner);
  cache.revisions = [](const std::string& /*key*/) {
    return stint::revision{.size = 1, .tag = "first"};
  };
  const stint::cached_store cached{inner, cache};
  const auto statistics = cached.statistics();
  gives<std::uint64_t>(statistics.hit_bytes + statistics.fetched_bytes + statistics.bypassed_bytes);
  gives<std::string>(statistics.last_problem);

  const auto old_key = stint::wrapping_key::from_file("/etc/keys/gpt");
  const auto new_key = stint::wrapping_key::from_command({"kms", "gpt"}, stint::seconds{60});
  options.run_store = stint::encrypted_store{cached, stint::wrapping_key::from_command({"kms"})};
  const stint::encrypted_store run{cached, new_key, {old_key}};
  run.rewrap();
  options.wrap_checkpoints = stint::store_wrappers{};
  gives<stint::any_store>(stint::store_wrappers{}(inner));
}

inline void steer(const stint::options& options) {
  stint::job_control control{options};
  gives<std::string>(control.status().state);
  gives<std::int64_t>(control.save());
  gives<std::int64_t>(control.evict("tray17"));
  control.unquarantine("tray17");
  gives<std::string>(control.dump().path);
  control.roll_back(12000, {6144000, 6400000});
  gives<std::int64_t>(control.stop());
}

inline void check_parts(const stint::bootstrap& setup, const stint::any_store& empty) {
  for (const auto& check : stint::testing::store_checks()) check.run(empty);
  stint::host comm{setup, stint::cpu{}};
  stint::testing::check_collectives(comm);
  setup.exchange("all have finished");
  stint::testing::check_abort(comm);
  stint::testing::check_stop<stint::host>(setup, stint::cpu{});

  const auto result = stint::check_pairs<stint::host>(empty, setup, stint::cpu{});
  gives<std::string>(name_of(result.status) + result.detail);
  for (const auto status : {stint::check_status::pass, stint::check_status::warn,
                            stint::check_status::fail, stint::check_status::skipped}) {
    gives<bool>(result.status == status);
  }
}

inline void bind_to_host(int local_rank, int local_size) {
  const auto host = topology::discover();
  gives<std::string>(host.name);
  gives<texts>(host.unknowns);
  const auto mine = topology::choose_binding(host, local_rank, local_size);
  topology::apply(mine);
  const auto settings = topology::nccl_settings(host, mine);
  for (const auto& [name, value] : settings.variables()) gives<std::string>(name + value);
  if (mine.gpu) gives<int>(mine.gpu_ordinal);
}

inline void place_ranks() {
  gives<texts>(topology::expand_hostlist("n[1-4]"));
  gives<std::string>(topology::compress_hostlist({"n1", "n2"}));
  gives<topology::cluster>(topology::gb300_nvl72(8));
  const auto tray = topology::gb200_nvl72(8).hosts.at(0);
  const std::vector<topology::slot> slots{
      {.host = tray.name, .where = tray.where, .index = 0, .previous_rank = 3}};

  stint::topology::request wanted{.axes = {{"data"}, {"tensor", 4}}, .spares = 4};
  wanted.confined = confinement(slots, wanted);
  gives<int>(capacity(slots, wanted.confined));
  const auto placed = place(slots, wanted);
  gives<std::vector<int>>(placed.ranks);
  gives<std::vector<int>>(moved_ranks(slots, wanted, placed));
  gives<std::vector<int>>(choose_keepers(slots));
  for (const auto& axis : topology::traffic_model{slots, wanted, 8}.predict(placed.ranks)) {
    gives<std::string>(axis.name);
    gives<std::vector<double>>(axis.by_level);
    gives<double>(axis.off_rail);
  }
}
