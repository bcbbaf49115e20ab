#pragma once

#include <fmt/core.h>

#include <boost/interprocess/streams/bufferstream.hpp>
#include <functional>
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
  boost::interprocess::ibufferstream stream{in.text().data(), in.text().size()};
  const auto last_read = [&] {
    const std::streamoff next = stream.rdbuf()->pubseekoff(0, std::ios::cur, std::ios::in);
    return static_cast<std::size_t>(std::max<std::streamoff>(next - 1, 0));
  };
  std::string key;
  bool is_in_list = false;
  std::size_t start = 0;
  const auto on_event = [&](int depth, json::parse_event_t event, const json& value) {
    using seen = json::parse_event_t;
    if (depth >= max_nesting && (event == seen::object_start || event == seen::array_start)) {
      in.fail_at(last_read(), too_deep);
    }
    if (depth == 1 && event == seen::key) key = value.get<std::string>();
    if (depth == 1) is_in_list = event == seen::array_start;
    if (depth != 2 || !is_in_list) return true;
    if (event == seen::object_start) start = last_read();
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
    in.fail_at(last_read(), "is not valid JSON: " + cause_of(problem));
  }
}

inline const json& member(const json& object, const char* key) {
  static const json absent;
  const auto found = object.find(key);
  return found == object.end() ? absent : *found;
}

template <class T>
T checked(const char* key, const json& from) {
  T value;
  checked_reader::read(key, from, value);
  return value;
}

inline std::size_t gpu_count_of(const json& capacity) {
  const auto& value = member(capacity, "nvidia.com/gpu");
  if (value.is_null()) return 0;
  const auto text = value.is_string() ? value.get<std::string>() : to_line(value);
  if (const auto count = integer_in<std::uint8_t>(text)) return *count;
  throw config_error{"nvidia.com/gpu is " + quote(text) + ", not a number up to 255"};
}

/// Why no new pod can start on a Node, or nothing.
inline std::string fault_of_node(const json& node) {
  if (member(member(node, "spec"), "unschedulable") == true) return "it is cordoned";
  for (const auto& each : member(member(node, "status"), "conditions")) {
    if (member(each, "type") == "Ready" && member(each, "status") != "True")
      return "it is not ready";
  }
  // A site's own taints reserve Nodes for pods that tolerate them, which may be this job's.
  for (const auto& each : member(member(node, "spec"), "taints")) {
    const auto key = checked<std::string>("key", member(each, "key"));
    if (key.starts_with("node.kubernetes.io/") && member(each, "effect") != "PreferNoSchedule")
      return "it has the taint " + quote(key);
  }
  return {};
}

inline topology::host host_of_node(const json& node) {
  const auto kind = checked<std::string>("kind", member(node, "kind"));
  if (!kind.empty() && kind != "Node") {
    throw config_error{quote(kind) + " is not a Node; use kubectl get nodes -o json"};
  }
  const auto& metadata = member(node, "metadata");
  node_labels labels;
  for (const auto& each : member(metadata, "labels").items()) {
    checked_reader::read(each.key().c_str(), each.value(), labels[each.key()]);
  }
  topology::host host{checked<std::string>("name", member(metadata, "name")),
                      location_of_labels(labels)};
  const auto& capacity = member(member(node, "status"), "capacity");
  if (const auto& cpus = member(capacity, "cpu"); cpus.is_string()) {
    host.hardware_threads = integer_in<int>(cpus.get<std::string>());
  }

  const auto number = [&](const char* key) {
    return integer_in<std::uint32_t>(labels[std::string{"nvidia.com/gpu."} + key]);
  };
  topology::gpu gpu{.model = labels["nvidia.com/gpu.product"]};
  if (gpu.model.ends_with("-SHARED")) gpu.model.resize(gpu.model.rfind('-'));
  if (const auto mib = number("memory")) gpu.memory_bytes = std::uint64_t{*mib} << 20U;
  const auto major = number("compute.major");
  const auto minor = number("compute.minor");
  if (major && minor) gpu.compute_capability = static_cast<int>(10 * *major + *minor);
  // With time slicing, the capacity counts each GPU that many times.
  const auto replicas = std::max(number("replicas").value_or(1), 1U);
  host.gpus.assign(gpu_count_of(capacity) / replicas, gpu);
  // Kubernetes does not say which GPUs it withholds.
  const auto& allocatable = member(member(node, "status"), "allocatable");
  if (allocatable.contains("nvidia.com/gpu")) {
    for (auto i = gpu_count_of(allocatable) / replicas; i < host.gpus.size(); ++i)
      host.gpus[i].fault = "it is not allocatable";
  }
  host.fault = fault_of_node(node);
  return host;
}

/// What a JSON file has listed so far.
class json_contents {
 public:
  explicit json_contents(const std::string& file) : result_{file} {}

  void add(const std::string& list, const json& entry) {
    auto& whole = result_.content;
    if (list == "items") result_.from = origin::kubernetes;
    if (list == "items") keep(host_of_node(entry));
    if (list == "hosts") keep(checked<topology::host>("hosts", entry));
    if (list == "switches") checked_reader::read("switches", entry, whole.switches.emplace_back());
    if (list == "stray_nics")
      whole.stray_nics.push_back(checked<topology::nic>("stray_nics", entry));
  }

  /// Takes what is left of the file without the objects in its lists.
  fragment finish(const json& rest) && {
    auto& whole = result_.content;
    if (rest.contains("metadata") && !rest.contains("items")) add("items", rest);
    if (!rest.contains("metadata") && !rest.contains("items") && !rest.contains("hosts")) {
      throw config_error{"this JSON is not from kubectl get nodes, nor from stint topo"};
    }
    if (const auto& items = member(rest, "items"); !items.empty()) add("items", items.front());
    checked_reader::read("the file", rest, whole);
    if (result_.from == origin::kubernetes) whole.switches = switches_on_paths(whole.hosts);
    return std::move(result_);
  }

 private:
  static constexpr std::size_t max_gpus = 2'000'000;

  void keep(topology::host host) {
    if (host.name.empty()) throw config_error{"a host has no name"};
    if (!names_.insert(host.name).second) throw config_error{quote(host.name) + " is listed twice"};
    if (std::cmp_greater(host.where.switches.size(), max_switch_levels + 1)) {
      throw config_error{fmt::format("{} is below more than the limit of {} levels of switches",
                                     quote(host.name), max_switch_levels)};
    }
    gpus_ += host.gpus.size();
    if (gpus_ > max_gpus) {
      throw config_error{fmt::format("there are more than the limit of {} GPUs", max_gpus)};
    }
    result_.content.hosts.push_back(std::move(host));
  }

  fragment result_;
  std::unordered_set<std::string> names_;
  std::size_t gpus_ = 0;
};

/// Reads the output of `kubectl get nodes -o json` or of `stint topo --json`.
inline fragment read_json_file(const source& in) {
  json_contents contents{in.name()};
  const auto rest = parse_json_lists(in, std::bind_front(&json_contents::add, &contents));
  try {
    return std::move(contents).finish(rest);
  } catch (const config_error& problem) {
    in.fail_at(trimmed(in.text()), problem.what());
  }
}

}  // namespace stint::detail::files
