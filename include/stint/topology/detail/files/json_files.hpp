#pragma once

#include <fmt/core.h>

#include <functional>
#include <istream>
#include <map>
#include <streambuf>
#include <string>
#include <string_view>
#include <unordered_set>
#include <utility>

#include <stint/core/detail/json.hpp>
#include <stint/topology/detail/discovery/scheduler_probe.hpp>
#include <stint/topology/detail/files/cluster_json.hpp>
#include <stint/topology/detail/files/fragment.hpp>
#include <stint/topology/detail/files/source.hpp>
#include <stint/topology/switches.hpp>

// Reads the JSON formats one host at a time, so that a large cluster is never a tree in memory.
namespace stint::detail::files {

/// Lets a parser read text in place, and tells how far it has come.
class text_buffer : public std::streambuf {
 public:
  explicit text_buffer(std::string_view text) {
    auto* const start = const_cast<char*>(text.data());  // It is only read.
    setg(start, start, start + text.size());
  }

  std::size_t offset() const { return static_cast<std::size_t>(gptr() - eback()); }
};

/// The parser's message, without its prefix and position.
inline std::string cause_of(const json::exception& problem) {
  std::string_view text = problem.what();
  take_until(text, ' ');
  if (text.starts_with("parse error")) take_until(text, ':');
  return std::string{trimmed(text.substr(0, 200))};
}

/// Parses an object whose lists may be long. Each object in such a list goes to `take` with the
/// list's key, and is then dropped. What `take` throws is reported with that object's line.
inline json parse_json_lists(const source& in,
                             const std::function<void(const std::string&, const json&)>& take) {
  text_buffer buffer{in.text()};
  std::istream stream{&buffer};
  std::string key;
  bool is_in_list = false;
  std::size_t start = 0;
  const auto on_event = [&](int depth, json::parse_event_t event, const json& value) {
    using seen = json::parse_event_t;
    if (depth >= max_nesting && (event == seen::object_start || event == seen::array_start)) {
      in.fail_at(buffer.offset() - 1,
                 fmt::format("is nested deeper than the limit of {}", max_nesting));
    }
    if (depth == 1 && event == seen::key) key = value.get<std::string>();
    if (depth == 1) is_in_list = event == seen::array_start;
    if (depth != 2 || !is_in_list) return true;
    if (event == seen::object_start) start = buffer.offset() - 1;
    if (event != seen::object_end) return true;
    try {
      take(key, value);
    } catch (const config_error& problem) {
      in.fail_at(start, fmt::format("in this entry of \"{}\": {}", key, problem.what()));
    }
    return false;
  };
  try {
    return json::parse(stream, on_event, true, /*ignore_comments=*/true);
  } catch (const json::exception& problem) {
    in.fail_at(std::max<std::size_t>(buffer.offset(), 1) - 1,
               "is not valid JSON: " + cause_of(problem));
  }
}

inline constexpr std::size_t max_gpus_in_a_file = 2'000'000;

/// Reads the output of `kubectl get nodes -o json` or of `stint topo --json`.
class json_file_reader {
 public:
  static fragment read(const source& in) {
    json_file_reader reader{in.name()};
    const auto rest = parse_json_lists(
        in, [&](const std::string& list, const json& entry) { reader.add(list, entry); });
    try {
      reader.finish(rest);
    } catch (const config_error& problem) {
      in.fail_at(trimmed(in.text()), problem.what());
    }
    return std::move(reader.result_);
  }

 private:
  explicit json_file_reader(const std::string& file) : result_{file} {}

  void add(const std::string& list, const json& entry) {
    auto& whole = result_.content;
    if (list == "items") add_node(entry);
    if (list == "hosts") keep(checked<topology::host>("hosts", entry));
    if (list == "switches") checked_reader::read("switches", entry, whole.switches.emplace_back());
    if (list == "stray_nics") {
      checked_reader::read("stray_nics", entry, whole.stray_nics.emplace_back());
    }
  }

  void finish(const json& rest) {
    auto& whole = result_.content;
    if (rest.contains("metadata") && !rest.contains("items")) add_node(rest);
    if (!rest.contains("metadata") && !rest.contains("items") && !rest.contains("hosts")) {
      throw config_error{"this JSON is not from kubectl get nodes, nor from stint topo"};
    }
    // Anything that is left in a list was not an object.
    if (const auto& items = member(rest, "items"); !items.empty()) add_node(items.front());
    checked_reader::read("the file", rest, whole);
    if (result_.from == origin::kubernetes)
      whole.switches = topology::switches_on_paths(whole.hosts);
  }

  static const json& member(const json& object, const char* key) {
    static const json absent;
    const auto found = object.find(key);
    return found == object.end() ? absent : *found;
  }

  template <class T>
  static T checked(const char* key, const json& from) {
    T value;
    checked_reader::read(key, from, value);
    return value;
  }

  static std::size_t gpu_count_of(const json& capacity) {
    const auto& value = member(capacity, "nvidia.com/gpu");
    if (value.is_null()) return 0;
    const auto text = value.is_string() ? value.get<std::string>() : to_line(value);
    if (const auto count = integer_in<std::uint8_t>(text)) return *count;
    throw config_error{"nvidia.com/gpu is " + quote(text) + ", not a number up to 255"};
  }

  static topology::gpu gpu_of(std::map<std::string, std::string>& labels) {
    const auto number = [&](const char* key) {
      return integer_in<std::uint32_t>(labels[std::string{"nvidia.com/gpu."} + key]);
    };
    topology::gpu gpu{.model = labels["nvidia.com/gpu.product"]};
    if (gpu.model.ends_with("-SHARED")) gpu.model.resize(gpu.model.rfind('-'));
    if (const auto mib = number("memory")) gpu.memory_bytes = std::uint64_t{*mib} << 20U;
    const auto major = number("compute.major");
    const auto minor = number("compute.minor");
    if (major && minor) gpu.compute_capability = static_cast<int>(10 * *major + *minor);
    return gpu;
  }

  void add_node(const json& node) {
    const auto kind = checked<std::string>("kind", member(node, "kind"));
    if (!kind.empty() && kind != "Node") {
      throw config_error{quote(kind) + " is not a Node; use kubectl get nodes -o json"};
    }
    const auto& metadata = member(node, "metadata");
    std::map<std::string, std::string> labels;
    for (const auto& each : member(metadata, "labels").items()) {
      checked_reader::read(each.key().c_str(), each.value(), labels[each.key()]);
    }
    topology::host host{checked<std::string>("name", member(metadata, "name")),
                        location_of_labels(labels)};
    const auto& capacity = member(member(node, "status"), "capacity");
    if (const auto& cpus = member(capacity, "cpu"); cpus.is_string()) {
      host.hardware_threads = integer_in<int>(cpus.get<std::string>());
    }
    // With time slicing, the capacity counts each GPU that many times.
    const auto replicas = integer_in<std::size_t>(labels["nvidia.com/gpu.replicas"]).value_or(1);
    host.gpus.assign(gpu_count_of(capacity) / std::max<std::size_t>(replicas, 1), gpu_of(labels));
    result_.from = origin::kubernetes;
    keep(std::move(host));
  }

  void keep(topology::host host) {
    if (host.name.empty()) throw config_error{"a host has no name"};
    if (!names_.insert(host.name).second) throw config_error{quote(host.name) + " is listed twice"};
    if (std::cmp_greater(host.where.switches.size(), max_switch_levels + 1)) {
      throw config_error{fmt::format("{} is below more than the limit of {} levels of switches",
                                     quote(host.name), max_switch_levels)};
    }
    gpus_ += host.gpus.size();
    if (gpus_ > max_gpus_in_a_file) {
      throw config_error{
          fmt::format("there are more than the limit of {} GPUs", max_gpus_in_a_file)};
    }
    result_.content.hosts.push_back(std::move(host));
  }

  fragment result_;
  std::unordered_set<std::string> names_;
  std::size_t gpus_ = 0;
};

}  // namespace stint::detail::files
