#pragma once

#include <string>
#include <string_view>
#include <variant>

#include <stint/core/detail/packing.hpp>
#include <stint/elastic/detail/membership/messages.hpp>

// The field lists of the records and the messages. Records are stored as JSON, so their keys must
// never change. Messages are packed without keys, so the order of their fields is what counts.
namespace stint::detail {

template <class Io>
void fields(Io io, process& who) {
  io("id", who.control.id);
  io("ip", who.control.ip);
  io("control_port", who.control.port);
  io("state_port", who.state_port);
  io("host", who.host);
  io("memory", who.memory);
  io("launch", who.launch);
  io("pid", who.mark.pid);
  io("pid_namespace", who.mark.pid_namespace);
  io("start_time", who.mark.start_time);
  io("started", who.started);
  io("nvlink_domain", who.where.nvlink_domain);
  io("switches", who.where.switches);
  io("local_rank", who.local_rank);
  io("has_nvlink", who.has_nvlink);
}

template <class Io>
void fields(Io io, member_entry& member) {
  fields(io, member.who);
  io("since", member.since);
  io("node", member.node);
}

template <class Io>
void fields(Io io, member_list& all) {
  io("generation", all.generation);
  io("coordinator", all.coordinator);
  io("members", all.members);
  io("spares", all.spares);
  io("confined", all.confined);
  io.if_present("left_out", all.left_out);
}

/// The claims of all protocol versions have the first two fields, so a mismatch can be named.
template <class Io>
void fields(Io io, claim& record) {
  io("generation", record.generation);
  io("protocol", record.protocol);
  if (record.protocol != protocol_version) return;
  io("coordinator", record.coordinator);
  io("fingerprint", record.fingerprint);
  io("heartbeat_timeout", record.heartbeat_timeout);
}

template <class Io>
void fields(Io io, beat_record& record) {
  io("generation", record.generation);
  io("coordinator", record.coordinator);
  io("doormen", record.bootstrap_relays);
  io("nonce", record.nonce);
  io.if_present("step", record.step);
}

template <class Io>
void fields(Io io, endpoint& where) {
  io("id", where.id);
  io("ip", where.ip);
  io("port", where.port);
}

template <class Io>
void fields(Io io, heartbeat& beat) {
  io("in_section", beat.in_section);
}

template <class Io>
void fields(Io io, rejoin_request& request) {
  io("generation", request.generation);
  io("reply_to", request.reply_to);
  io("from_candidate", request.from_candidate);
  io("after_stall", request.after_stall);
  io("forward_to", request.forward_to);
}

template <class Io>
void fields(Io io, ballot& vote) {
  io("generation", vote.generation);
  io("round", vote.round);
  io("votes", vote.votes.answers);
  io("balance", vote.votes.checksum);
  io("busy", vote.votes.busy);
  io("ends_generation", vote.votes.ends_generation);
  io("counts", vote.votes.counts);
  io("spares", vote.votes.spares);
  io("spare_hosts", vote.votes.spare_hosts);
  io("tags", vote.votes.tags);
  io("parts", vote.votes.parts);
  io("samples", vote.votes.samples);
  io("dropped_bytes", vote.votes.dropped_bytes);
}

template <class Io>
void fields(Io io, verdict& result) {
  fields(io, static_cast<ballot&>(result));
  io("last", result.last);
  io("is_large", result.is_large);
}

template <class Io>
void fields(Io io, round_id& id) {
  io("generation", id.generation);
  io("round", id.round);
}

template <class Io>
void fields(Io io, member_status& who) {
  io("id", who.id);
  io("state", who.state);
  io("last_verdict", who.last_verdict);
  io("stepped_in", who.last_step.generation);
  io("round", who.last_step.round);
  io("rank", who.last_step.rank);
  io("open_vote", who.open_vote);
  io("request", who.request);
  io("silent_neighbour", who.silent_neighbour);
}

template <class Io>
void fields(Io io, verdict_request& request) {
  io("reply_to", request.reply_to);
}

template <class Io>
void fields(Io io, verdict_copy& copy) {
  io("whole", copy.whole);
}

template <class Io>
void fields(Io io, join_message& join) {
  io("generation", join.generation);
  io("statuses", join.statuses);
  io("newcomers", join.newcomers);
}

template <class Io>
void fields(Io io, tree_node& member) {
  fields(io, member.where);
  io("rank", member.rank);
  io("since", member.since);
  io("node", member.node);
  io("rpc_port", member.rpc_port);
  io("awaits_verdict", member.awaits_verdict);
}

template <class Io>
void fields(Io io, view_update& update) {
  io("generation", update.generation);
  io("size", update.size);
  io("coordinator", update.coordinator);
  io("last_arrival", update.last_arrival);
  io("newest_verdict", update.newest_verdict);
  io("confined", update.confined);
  io("hosts", update.hosts);
  io("are_links_suspect", update.links.are_suspect);
  io("is_any_link_avoided", update.links.is_any_avoided);
  io("subtree", update.subtree);
  io("parent", update.parent);
  io("spares", update.spares);
  io("left_out", update.left_out);
}

template <class Io>
void fields(Io io, save_request& request) {
  io("generation", request.generation);
  io("stepped_in", request.stepped_in);
  io("holders", request.holders);
  io("holder_ids", request.holder_ids);
}

template <class Io>
void fields(Io io, generation_ended& end) {
  io("generation", end.generation);
  io("kind", end.why.kind);
  io("culprit", end.why.culprit);
  io("cause", end.why.cause);
}

template <class Io>
void fields(Io io, job_complete& complete) {
  io("generation", complete.generation);
}

/// The frame for a message: a letter for its type, then its packed fields.
inline std::string encode(const message& content) {
  std::string frame{static_cast<char>('a' + content.index())};
  std::visit([&](const auto& each) { packer{&frame}("", each); }, content);
  return frame;
}

/// Throws `regroup` if the frame is not a whole message.
template <std::size_t Index = 0>
message decode(std::string_view frame) {
  if constexpr (Index == std::variant_size_v<message>) {
    throw regroup{"a message of an unknown type"};
  } else {
    if (!frame.starts_with(static_cast<char>('a' + Index))) return decode<Index + 1>(frame);
    return unpack<std::variant_alternative_t<Index, message>>(frame.substr(1));
  }
}

}  // namespace stint::detail
