// Frozen: what a program of release 0.1 may use with <stint/stint.hpp> alone.
#include <array>
#include <chrono>
#include <optional>
#include <span>
#include <stint/stint.hpp>
#include <stop_token>
#include <string>
#include <vector>

#include "gives.hpp"

using generation = stint::generation<stint::host>;
using texts = std::vector<std::string>;

static_assert(stint::exit_status::success == 0 && stint::exit_status::failure == 1 &&
              stint::exit_status::bad_input == 2 && stint::exit_status::replace_me == 75 &&
              stint::exit_status::give_up == 79 && stint::exit_status::requeue == 85);

template <class... Errors>
constexpr bool are_errors = (std::derived_from<Errors, stint::error> && ...);
static_assert(std::derived_from<stint::error, std::exception>);
static_assert(are_errors<stint::regroup, stint::config_error, stint::storage_error,
                         stint::damage_error, stint::fatal_error, stint::preempted>);

static_assert(std::same_as<stint::seconds, std::chrono::duration<double>>);
static_assert(std::same_as<stint::dims, std::vector<std::int64_t>>);
static_assert(std::same_as<stint::stream_of<stint::host>, stint::cpu::stream>);
static_assert(std::same_as<stint::host::device_type, stint::cpu>);
static_assert(stint::communicator<stint::host> && !stint::resizable<stint::host>);
static_assert(stint::device<stint::cpu> && stint::element<stint::bfloat16>);
static_assert(stint::store<stint::any_store> && stint::piecewise_store<stint::directory_store>);

/// Whether the `restore` event spells `source` so.
constexpr bool is_spelt(stint::restored_from source, std::string_view spelling) {
  return name_of(source) == spelling;
}
static_assert(is_spelt(stint::restored_from::own_memory, "own memory") &&
              is_spelt(stint::restored_from::peers, "peers") &&
              is_spelt(stint::restored_from::snapshot, "snapshot") &&
              is_spelt(stint::restored_from::checkpoint, "checkpoint") &&
              is_spelt(stint::restored_from::initial_values, "initial values"));

/// The fields that have no variable. settings.cpp has the others.
inline stint::options set_options() {
  auto options = stint::options::from_environment();
  options.axes = {{"data"}, {"tensor", 4}};
  options.overlays = {{{"expert_data"}, {"expert", 8}}};
  options.legal_size = [](int ranks) { return 1024 % ranks == 0; };
  options.fingerprint["data"] = "text";
  options.live_fingerprint = {{"--steps", "10"}};
  options.location = {.nvlink_domain = "rack1", .switches = {"spine", "leaf1"}};
  options.checkpoint_at_finish = false;
  options.peak_flops = stint::peak_flops("NVIDIA GB200", stint::precision::fp8).value();
  options.run_store = stint::directory_store{"run"};
  options.wrap_checkpoints = [](stint::any_store plain) { return plain; };
  options.on_event = [](const stint::event& news) { gives<std::string>(news.name); };
  options.on_durable = [](const stint::checkpoint_info& saved) { gives<std::string>(saved.key); };
  options.on_fatal = [](const std::string& /*cause*/) {};
  options.health.policy = [](const stint::finding& sign) {
    gives<std::string>(sign.evidence);
    gives<stint::remedy>(sign.advice);
    return sign.check == "throttling" ? stint::remedy::evict : stint::default_policy(sign);
  };
  return options;
}

inline void describe_state(stint::state& state, std::vector<float>& mine, std::uint64_t& engine) {
  const stint::box part{{0, 2}, {8, 2}};
  gives<stint::dims>(part.offsets);
  gives<stint::dims>(part.extents);
  state.add("bias", mine);
  state.add("embedding", std::span{mine}, {.shape = {8, 4}});
  state.add("qkv", mine, {.shape = {8, 4}, .region = part, .split_over = {"tensor"}});
  state.add("exp_avg", mine,
            {.shape = {8, 4}, .region = stint::flat_range{0, 16}, .split_over = {"data"}});
  state.add("stage2.norm", mine, {.split_over = {"pipeline"}});
  stint::layout where{.shape = {8, 4},
                      .region = std::vector{part, part},
                      .split_over = {"tensor", "data"},
                      .slice = stint::flat_range{0, 4}};
  where.slice = {0, 8};
  state.add("c_attn", stint::view{mine}.slice(0, 8), where);
  state.add_small("rng", engine);
  state.remove("bias");
}

inline void find_place(const stint::mesh& ranks) {
  gives<int>(ranks.rank());
  gives<int>(ranks.size());
  const stint::position place = ranks.along("tensor");
  gives<int>(place.index);
  gives<int>(place.count);
  gives<bool>(place != stint::position{});
  const auto [begin, end] = place.share_of(70);
  gives<std::int64_t>(end - begin);
  gives<stint::position>(ranks.across_others({"tensor"}));
  gives<bool>(ranks.shares_coordinates(1, {"tensor"}));
  gives<bool>(ranks.is_elastic("data"));
}

inline void step(generation& gen, stint::sampler& sampler, std::vector<float>& gradient) {
  stint::cpu::stream stream;
  const auto share = gen.mesh().along("data");
  gives<std::vector<std::uint64_t>>(sampler.next(64, share));
  gives<std::int64_t>(sampler.cursor());

  const std::vector<stint::view> gradients{gradient};
  stint::reducer reducer{gen.group("data"), gradients};
  const stint::reducer<stint::host> with_smaller_buckets{gen.world(), gradients, 1024};
  reducer.ready(0, stream);
  reducer.finish(stream);

  gen.cross_check(gradient, stream);
  gives<bool>(
      gen.blame_non_finite(share, [&](stint::position) { return stint::is_finite(gradient[0]); }));
  stint::step_report report{.loss = 0.5,
                            .flops = 1e9,
                            .skip = true,
                            .work = 3,
                            .data_wait = stint::seconds{1},
                            .compute = stint::seconds{1}};
  report.loss = std::nullopt;
  report.loss = gradient[0];
  if (report.loss) gives<double>(*report.loss);
  gives<bool>(gen.commit(stream, [] {}, report));
  gen.commit(stream, [] {});
  gen.record("train", {{"grad_norm", 0.5}, {"step", gen.step()}});
  if (const auto steps = gen.checkpoint_steps(); !steps.empty()) {
    gen.roll_back(steps.back(), {0, sampler.cursor() + 100});
  }
}

inline void loop(stint::state& state, std::vector<float>& gradient) {
  stint::sampler sampler{/*samples=*/1000, /*seed=*/1};
  sampler.add_to(state);
  sampler.add_to(state, "another.cursor");
  stint::job<stint::host> job{set_options(), stint::cpu{}};
  gives<stint::cpu>(job.device());
  gives<int>(job.binding().gpu_ordinal);
  job.report({"fans", "fan 3 has stopped", stint::remedy::restart});
  job.report({"fans", "fan 3 is loud", stint::remedy::ignore});
  job.preempt();

  std::optional<generation> gen;  // As a framework that owns the loop keeps it.
  while ((gen = job.join())) try {
      stint::registration section;
      section = gen->section("evaluation", std::chrono::minutes{30});
      const auto watch = gen->watch({.name = "NVSHMEM",
                                     .check = []() -> std::optional<std::string> { return {}; },
                                     .abort = [] {}});
      gives<stint::restored_from>(gen->restore(state));
      gen->restore(state, /*initialise=*/[] {});
      gives<std::string>(gen->cluster().hosts.at(0).name);
      while (gen->steps_remain(2000)) step(*gen, sampler, gradient);
      gives<std::int64_t>(gen->step());
      gives<bool>(gen->is_coordinator());
      gives<bool>(gen->is_stopping());
      gives<bool>(gen->is_preempted());
      gen->finish();
    } catch (const stint::regroup&) {
      gen.reset();
    }
  gives<int>(stint::guarded_main([&] { job.run([](generation& /*gen*/) {}); }));
}

inline void communicate(std::vector<float>& in, std::vector<float>& out) {
  stint::bootstrap setup = stint::bootstrap_through(stint::directory_store{"meet"}, 0, 2);
  setup = {.rank = 0,
           .size = 2,
           .exchange = [](const std::string& mine) { return texts(2, mine); },
           .host = "n1",
           .domain = "rack1",
           .address = "127.0.0.1",
           .timeout = stint::seconds{60},
           .stop = std::stop_token{}};
  stint::host world{setup};
  stint::cpu::stream stream;
  world.all_reduce(stint::view{in.data(), in.size(), stint::dtype::f32}, stream);
  for (const auto op : {stint::reduction::sum, stint::reduction::min, stint::reduction::max}) {
    world.all_reduce(in, stream, op);
    world.reduce_scatter(in, out, stream, op);
  }
  world.reduce_scatter(in, out, stream);
  world.all_gather(in, out, stream);
  world.broadcast(in, /*root=*/0, stream);
  world.all_to_all(in, out, stream);
  world.send(in, 1, stream);
  world.receive(out, 1, stream);
  world.send_receive(in, 1, out, 1, stream);
  world.barrier(stream);
  gives<stint::host>(world.split(/*color=*/world.rank(), /*key=*/world.size()));
  gives<bool>(world.is_busy());
  world.wait();
  world.abort();
}

inline void use_memory(const stint::state& state) {
  const auto device = stint::cpu::for_local_rank(0);
  stint::cpu::stream stream{device};
  const stint::buffer<float> data{device, 8};
  const stint::buffer<float> mirror{device.allocate_host(32), data.size()};
  const stint::view all = data;
  device.copy(mirror.data(), data.data(), all.bytes(), stream);
  gives<std::size_t>(all.count());
  gives<stint::dtype>(all.type());
  stream.enqueue([] {});
  stint::cpu::event copied{device};
  copied.record(stream);
  copied.synchronize();
  stream.synchronize();

  using stint::dtype;
  for (const auto reducible : {dtype::f64, dtype::f32, dtype::bf16, dtype::f16, dtype::u8,
                               dtype::i8, dtype::u32, dtype::i32, dtype::u64, dtype::i64}) {
    gives<std::size_t>(stint::with_element_type(reducible, [](auto zero) { return sizeof zero; }));
  }

  stint::digester digests{device};
  digests.start(state, stream);
  gives<std::uint64_t>(digests.result());

  const stint::fixed_point format{/*terms=*/64, /*bound=*/256};
  gives<std::int64_t>(format.encode(0.5F));
  gives<double>(format.decode(1));
  gives<bool>(format.overflowed(1));
}

inline void save_without_a_job(stint::state& state, const stint::text_exchange& all_gather) {
  const stint::directory_store run{"runs/mine"};
  const stint::checkpointer_options retention{.keep = 2, .fingerprint = {}, .keep_every = 50};
  const stint::checkpointer<stint::cpu> sparing{run, retention};
  stint::checkpointer<stint::cpu> checkpoints{run};
  const std::int64_t number = stint::next_generation(run);
  gives<std::optional<stint::version>>(checkpoints.restore(state));
  gives<std::int64_t>(checkpoints.restore(state, all_gather)->step);
  checkpoints.reserve(state, stint::mesh{0, 2});
  stint::cpu::stream stream;
  auto copy = checkpoints.save(state, stint::mesh{0, 2}, {number, 10}, stream);
  copy.wait();
  checkpoints.save(state, stint::mesh{0, 2}, {number, 20}, stream);
  checkpoints.flush();

  for (const auto& each : stint::list_checkpoints(run)) {
    gives<texts>(stint::verify_checkpoint(run, each.key));
    stint::export_checkpoint(run, each.key, stint::directory_store{"out"});
  }
  const std::chrono::hours timeout{1};
  for (stint::version seen; const auto next = stint::await_checkpoint(run, seen, timeout);
       seen = next->at) {
    gives<bool>(stint::pin_checkpoint(run, next->key, "eval"));
    stint::unpin_checkpoint(run, next->key, "eval");
  }
}

inline void measure(const stint::any_store& run) {
  gives<double>(stint::flops_per_token({.parameters = 671'000'000'000,
                                        .layers = 61,
                                        .width = 7168,
                                        .context = 4096,
                                        .expert_parameters = 654'000'000'000,
                                        .experts = 256,
                                        .experts_per_token = 8}));
  gives<std::optional<double>>(stint::peak_flops("NVIDIA H200"));
  gives<double>(stint::measure_peak_flops([](float*, float*, float*, std::size_t) {}));

  stint::event_log log{run};
  log.record({"validation", 1, {{"loss", 2.5}}});
  const std::vector<stint::event> events = stint::read_events(run).events;
  gives<double>(events.at(0).time);
  gives<std::int64_t>(events.at(0).generation);
  gives<std::optional<std::string>>(stint::notice_of(events.at(0)));
  const auto summary = stint::summarise(events);
  gives<double>(summary.goodput());
  gives<double>(summary.goodput_with_spares());
  gives<double>(summary.idle_spares);
  gives<double>(summary.badput.at("restore"));
  gives<std::optional<double>>(summary.mfu);
  gives<double>(summary.mean_step->compute);
  gives<std::size_t>(summary.recoveries.size());
}

// A store, a device and a communicator of the user's, each with only the members that it must have.

using bytes = std::span<const std::byte>;

struct my_store {
  bool create(const std::string& key, bytes data, stint::readers who) const;
  void replace(const std::string& key, bytes data) const;
  void append(const std::string& key, bytes data) const;
  std::optional<std::size_t> read(const std::string& key, std::uint64_t offset,
                                  std::span<std::byte> into) const;
  std::optional<std::uint64_t> size(const std::string& key) const;
  texts list(const std::string& key) const;
  void remove(const std::string& key) const;
  std::string locate(const std::string& key) const;
};
static_assert(stint::store<my_store>);

struct my_store_with_optional_members : my_store {
  bool create_streaming(const std::string& key, bytes data, const stint::arrival& await) const;
  bool create_from(const std::string& key, std::uint64_t size, const stint::piece_maker& produce,
                   stint::readers who) const;
  stint::revision_source revisions() const;
};
static_assert(stint::streaming_store<my_store_with_optional_members> &&
              stint::piecewise_store<my_store_with_optional_members> &&
              stint::revisioned_store<my_store_with_optional_members>);

struct my_device {
  struct stream;
  struct event {
    explicit event(const my_device& device);
    void record(stream& on);
    void synchronize() const;
  };
  struct stream {
    explicit stream(const my_device& device);
    void wait(const event& point);
    void synchronize();
  };
  static my_device for_local_rank(int local_rank);
  std::shared_ptr<std::byte> allocate(std::size_t size) const;
  std::shared_ptr<std::byte> allocate_host(std::size_t size) const;
  stint::registration pin(std::span<std::byte> pages) const;
  void copy(void* to, const void* from, std::size_t size, stream& on) const;
};
static_assert(stint::device<my_device>);

class my_communicator : public stint::collectives<my_communicator, my_device::stream> {
 public:
  using device_type = my_device;

  my_communicator(const stint::bootstrap& setup, const device_type& /*device*/)
      : collectives{setup.rank, setup.size} {}
  device_type device() const;
  my_communicator split(int color, int key);
  void wait();
  void abort() noexcept;
  bool is_busy() const;

 private:
  friend collectives;

  static void enqueue(const stint::call& request, my_device::stream& /*stream*/) {
    using kind = stint::call_kind;
    for (const auto each : {kind::all_reduce, kind::reduce_scatter, kind::all_gather,
                            kind::broadcast, kind::all_to_all, kind::send_receive, kind::barrier}) {
      gives<bool>(request.kind == each);
    }
    gives<stint::const_view>(request.in);
    gives<stint::view>(request.out);
    gives<stint::reduction>(request.op);
    gives<bool>(request.to == stint::call::nobody || request.from == stint::call::nobody);
  }
};
static_assert(stint::communicator<my_communicator>);

struct my_resizable : my_communicator {
  using my_communicator::my_communicator;
  my_resizable(const stint::bootstrap& setup, const device_type& device,
               std::optional<my_resizable> predecessor);
  my_resizable split(int color, int key);
  std::string origin() const;
};
static_assert(stint::resizable<my_resizable>);

inline void train_with_own_parts(stint::options options, stint::state& state) {
  gives<bool>(my_store{}.create("secret", {}, stint::readers::owner));
  options.run_store = my_store{};
  options.stores["mine"] = [](const std::string& /*url*/) { return my_store{}; };
  stint::job<my_communicator> job{options};
  my_device::stream stream{job.device()};
  job.run([&](auto& gen) {
    gen.restore(state);
    gen.world().barrier(stream);
    gen.commit(stream, [] {});
  });
}
