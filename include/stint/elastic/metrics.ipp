#include <fmt/core.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include <stint/elastic/detail/builtin_component.hpp>
#include <stint/elastic/detail/groups/pace_metrics.hpp>
#include <stint/elastic/detail/groups/stream_metrics.hpp>
#include <stint/elastic/detail/roles.hpp>
#include <stint/elastic/metrics.hpp>

namespace stint::detail {

/// Times this rank's part of each step, and logs what all ranks' times come to. The times ride on
/// the commit vote as histograms, so their cost does not grow with the ranks.
///
/// A straggler is found among its peers: the ranks with its role and amount of work. There can be
/// as many such groups as ranks, so a vote has the times of only a sample, drawn anew for each
/// step.
class metrics_component final : public builtin_component {
 public:
  static constexpr auto name = "metrics";

  metrics_component(job_context& job, const metrics_options& setup) : job_{&job}, setup_{setup} {}

  void after_restore(generation_context& context, restored_from /*source*/) override {
    auto& gen = generation_state::of(context);
    role_ = role_in(gen.mesh());
    ranks_ = gen.view.size;
    rank_ = gen.view.rank();
    pace_.begin_generation();
    previous_ = last_;
    last_ = {gen.number(), gen.joined_at, clock::now()};
    job_->sections.take_times();
    *gen.state().data_wait = {};
  }

  void before_vote(generation_context& context, const step_report& report,
                   step_vote& mine) override {
    auto& gen = generation_state::of(context);
    const auto waits = count_waits(gen, report.data_wait, mine);
    auto own = report.compute;
    if (gen.on_stream && waits) {
      stream_metrics::count(*gen.on_stream, mine);
      if (!own) own = elapsed_since(gen.step_begun) - gen.on_stream->waited() - *waits;
    }
    pace_.count(report, gen.state(), job_->self.host(),
                own ? std::optional{bucket_of(*own)} : std::nullopt, mine);
    if (!own) return;
    mine.count(compute_topic, bucket_of(*own));
    const auto peers = fmt::format("{}{} {}", gen.step(), role_, report.work);
    mine.raw().samples[std::hash<std::string>{}(peers)][bucket_of(*own)] = 1;
  }

  void finish(generation_context& context) override {
    step_vote mine{context.ranks().rank()};
    count_waits(generation_state::of(context), {}, mine);
    after_last_step_ = context.ranks().round("the last times", mine.raw()).counts;
  }

  void annotate(event& news, const step_vote& vote) override {
    if (news.name == "restore") return add_spans(news);
    if (news.name == "finish") news.fields["blocked_s"] = 0.0;
    add_times(news.name == "step" ? vote.raw().counts : after_last_step_, news);
    if (news.name != "step") return;
    stream_metrics::annotate(news, vote, ranks_);
    pace_.annotate(news, vote, vote.counts(compute_topic), rank_);
  }

 private:
  static constexpr const char* compute_topic = "stint: compute";
  static constexpr std::string_view longest_topic = "stint: longest ";
  static constexpr seconds worth_logging{1e-4};

  struct restore_times {
    std::int64_t generation = 0;
    instant joined{};
    instant restored{};
  };

  /// Gives how long this rank has waited for saves and for data, unless it has been in a section.
  std::optional<seconds> count_waits(generation_state& gen, seconds for_data,
                                     step_vote& mine) const {
    const auto add = [&](const std::string& field, seconds time) {
      if (time > worth_logging) mine.count(std::string{longest_topic} + field, bucket_of(time));
    };
    const auto blocked = std::exchange(gen.blocked, {});
    for_data += std::exchange(*gen.state().data_wait, {});
    const auto in_sections = job_->sections.take_times();
    add("blocked_s", blocked);
    add("data_wait_s", for_data);
    for (const auto& [section, time] : in_sections) add("section." + section, time);
    return in_sections.empty() ? std::optional{blocked + for_data} : std::nullopt;
  }

  /// These let a ledger do without the hosts' clocks.
  void add_spans(event& news) const {
    news.fields["seated_s"] = elapsed_since(last_.joined).count();
    if (setup_.peak_flops > 0) news.fields["peak_flops"] = setup_.peak_flops;
    if (previous_.generation == 0) return;
    news.fields["previous"] = previous_.generation;
    news.fields["since_previous_s"] = seconds{last_.restored - previous_.restored}.count();
  }

  /// A step is delayed by its slowest rank.
  void add_times(const histograms& all, event& news) const {
    const auto set = [&](const std::string& field, seconds time) {
      news.fields[field] = to_millionths(time.count());
    };
    set("elapsed_s", elapsed_since(last_.restored));
    for (const auto& [topic, values] : all) {
      if (topic.starts_with(longest_topic))
        set(topic.substr(longest_topic.size()), time_of(values.rbegin()->first));
    }
    const auto timed = all.find(compute_topic);
    if (timed == all.end() || total_of(timed->second) != ranks_) return;
    seconds total{};
    for (const auto& [bucket, count] : timed->second) total += time_of(bucket) * count;
    set("compute_s", total / ranks_);
    set("waiting_s", time_of(timed->second.rbegin()->first) - total / ranks_);
  }

  job_context* job_;
  metrics_options setup_;
  std::string role_;
  int ranks_ = 0;
  int rank_ = 0;
  pace_metrics pace_;
  restore_times last_;
  restore_times previous_;
  histograms after_last_step_;
};

}  // namespace stint::detail

namespace stint::components {

component_list metrics(const metrics_options& setup) {
  return detail::builtin<detail::metrics_component>(detail::hook_order::metrics, setup);
}

}  // namespace stint::components
