#pragma once

#include <pugixml.hpp>
#include <sstream>
#include <string>

namespace stint::detail {

/// Parses the body of an S3 or STS reply. The result is empty unless the whole text is XML.
inline pugi::xml_document parse_reply(const std::string& text) {
  pugi::xml_document document;
  constexpr auto flags = pugi::parse_default | pugi::parse_ws_pcdata_single;
  if (!document.load_buffer(text.data(), text.size(), flags)) document.reset();
  return document;
}

/// The first `Error`, be it the whole reply, as from S3, or a part, as from STS or a batch.
inline pugi::xml_node error_in(const pugi::xml_document& reply) {
  const auto whole = reply.child("Error");
  return whole.empty() ? reply.document_element().child("Error") : whole;
}

inline void add_text(pugi::xml_node parent, const char* name, const std::string& text) {
  parent.append_child(name).text().set(text.c_str());
}

inline std::string request_body(const pugi::xml_document& document) {
  std::ostringstream text;
  document.save(text, "", pugi::format_raw | pugi::format_no_declaration);
  return text.str();
}

}  // namespace stint::detail
