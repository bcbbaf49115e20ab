#pragma once

#include <string>
#include <variant>

#include <stint/core/detail/json.hpp>
#include <stint/elastic/detail/messages.hpp>

namespace stint::detail {

inline void to_json(json& out, const process& who) {
  out["id"] = who.control.id;
  out["ip"] = who.control.ip;
  out["control_port"] = who.control.port;
  out["state_port"] = who.state_port;
  out["host"] = who.host;
  out["launch"] = who.launch;
  out["pid"] = who.mark.pid;
  out["pid_namespace"] = who.mark.pid_namespace;
  out["start_time"] = who.mark.start_time;
  out["started"] = who.started;
}

inline void from_json(const json& in, process& who) {
  who = {{in.at("id"), in.at("ip"), in.at("control_port")},
         in.at("state_port"),
         in.at("host"),
         in.at("launch"),
         {in.at("pid"), in.at("pid_namespace"), in.at("start_time")},
         in.at("started")};
}

inline void to_json(json& out, const roster& all) {
  out["generation"] = all.generation;
  out["coordinator"] = all.coordinator;
  auto& members = out["members"] = json::array();
  for (const auto& each : all.members) members.emplace_back(each.who)["since"] = each.since;
  auto& spares = out["spares"] = json::array();
  for (const auto& each : all.spares) spares.emplace_back(each);
}

inline void from_json(const json& in, roster& all) {
  all.generation = in.at("generation");
  all.coordinator = in.at("coordinator");
  for (const auto& each : in.at("members")) all.members.push_back({each, each.at("since")});
  for (const auto& each : in.at("spares")) all.spares.push_back(each);
}

inline void to_json(json& out, const claim& record) {
  out["generation"] = record.generation;
  out["protocol"] = record.protocol;
  out["coordinator"] = record.coordinator;
  out["fingerprint"] = record.fingerprint;
}

/// Of another protocol's claim, only the generation and the version are read.
inline void from_json(const json& in, claim& record) {
  record.generation = in.at("generation");
  record.protocol = in.at("protocol");
  if (record.protocol != protocol_version) return;
  in.at("coordinator").get_to(record.coordinator);
  in.at("fingerprint").get_to(record.fingerprint);
}

inline void to_json(json& out, const ballot& vote) {
  out["generation"] = vote.generation;
  out["round"] = vote.round;
  out["votes"] = vote.votes.answers;
}

inline void from_json(const json& in, ballot& vote) {
  vote.generation = in.at("generation");
  vote.round = in.at("round");
  in.at("votes").get_to(vote.votes.answers);
}

inline void to_json(json& out, const verdict& result) {
  to_json(out, static_cast<const ballot&>(result));
  out["last"] = result.last;
}

inline void from_json(const json& in, verdict& result) {
  from_json(in, static_cast<ballot&>(result));
  result.last = in.at("last");
}

inline std::string encode(const message& content) {
  json out;
  if (const auto* call = std::get_if<summons>(&content)) {
    out["generation"] = call->generation;
    out["coordinator"] = call->coordinator;
  } else if (const auto* vote = std::get_if<ballot>(&content)) {
    out = *vote;
  } else if (const auto* result = std::get_if<verdict>(&content)) {
    out = *result;
  } else if (const auto* greeting = std::get_if<hello>(&content)) {
    out["generation"] = greeting->generation;
    out["who"] = greeting->who;
    out["last_seen"] = or_null(greeting->last_seen);
  } else if (const auto* answer = std::get_if<welcome>(&content)) {
    out["sealed"] = answer->sealed;
    out["settlement"] = or_null(answer->settlement);
  } else if (const auto* end = std::get_if<over>(&content)) {
    out["generation"] = end->generation;
    out["kind"] = static_cast<int>(end->why.kind);
    out["culprit"] = end->why.culprit;
    out["cause"] = end->why.cause;
  } else if (const auto* goodbye = std::get_if<farewell>(&content)) {
    out["generation"] = goodbye->generation;
  }
  out["type"] = content.index();
  return to_line(out);
}

/// Throws if the frame is no message.
inline message decode(const std::string& frame) {
  const auto in = json::parse(frame);
  const std::size_t type = in.at("type");
  const auto is = [&](const message& example) { return example.index() == type; };
  if (is(heartbeat{})) return heartbeat{};
  if (is(ballot{})) return in.get<ballot>();
  if (is(verdict{})) return in.get<verdict>();
  if (is(summons{})) return summons{in.at("generation"), in.at("coordinator")};
  if (is(farewell{})) return farewell{in.at("generation")};
  if (is(over{})) {
    const auto kind = static_cast<fault_kind>(in.at("kind").get<int>());
    return over{in.at("generation"), {kind, in.at("culprit"), in.at("cause")}};
  }
  if (is(hello{})) {
    hello greeting{in.at("generation"), in.at("who")};
    read_optional(in.at("last_seen"), greeting.last_seen);
    return greeting;
  }
  welcome answer{in.at("sealed")};
  read_optional(in.at("settlement"), answer.settlement);
  return answer;
}

}  // namespace stint::detail
