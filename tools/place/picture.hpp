#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "markup.hpp"
#include "plan.hpp"
#include "table.hpp"

namespace placing {

/// An SVG picture with a box for each rack, a row for each host and a cell for each slot.
class picture {
 public:
  static std::string of(const plan& chosen) { return picture{chosen}.draw(); }

 private:
  using pixels = std::ptrdiff_t;

  static constexpr pixels margin = 16;
  static constexpr pixels row_height = 18;
  static constexpr pixels letter_width = 7;
  static constexpr pixels heading = 40;
  static constexpr pixels page_width = 1400;
  /// Their number is prime, so that racks of any usual size do not repeat a pattern.
  static constexpr std::array<std::string_view, 11> colours{
      "#8ec1e8", "#f7b26a", "#93d39a", "#f2969a", "#c3aee6", "#f0dd7a",
      "#7fd6d0", "#eeaed6", "#c9d67c", "#d2b295", "#a9b4f5"};

  explicit picture(const plan& chosen)
      : plan_{chosen}, racks_{chosen.racks()}, group_{chosen.wanted.confined} {
    if (group_ == 1) {
      for (const auto& each : chosen.model.axes()) {
        if (each.stride == 1 && each.size > 1) group_ = each.size;
      }
    }
    cell_width_ =
        letter_width * (1 + std::max<pixels>(2, std::ssize(fmt::to_string(chosen.size()))));
    for (const auto& each : chosen.slots)
      name_width_ = std::max(name_width_, letter_width * (1 + std::ssize(each.host)));
    for (const auto& rack : racks_) {
      box_width_ = std::max(box_width_, letter_width * std::ssize(label_of(rack)));
      for (const auto& host : rack.hosts)
        box_width_ = std::max(box_width_, name_width_ + cell_width_ * std::ssize(host));
    }
    box_width_ += margin;
  }

  /// Names come from files, so they may hold anything.
  void write(pixels x, pixels y, const std::string& text, std::string_view style = "") {
    body_ += fmt::format("<text x='{}' y='{}'{}>{}</text>\n", x, y, style, as_markup(text));
  }

  std::string draw() {
    const auto title = fmt::format("{}: {} ranks, {} spares", sizes_of(plan_), plan_.size(),
                                   plan_.placed.spares.size());
    const auto legend = fmt::format("One colour for each group of {}. Spares are white.{}", group_,
                                    plan_.moved ? " Moved ranks have a frame." : "");
    write(margin, margin + 8, title, " font-weight='bold'");
    write(margin, margin + 8 + row_height, legend);
    pixels width = 2 * margin + letter_width * std::max(std::ssize(title), std::ssize(legend));
    pixels x = margin;
    pixels y = margin + heading;
    pixels bottom = y;
    for (const auto& each : racks_) {
      if (x > margin && x + box_width_ > page_width) {
        x = margin;
        y = bottom;
      }
      bottom = std::max(bottom, y + draw_rack(each, x, y) + margin);
      width = std::max(width, x += box_width_ + margin);
    }
    return fmt::format(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{0}' height='{1}' viewBox='0 0 {0} {1}' "
        "font-family='monospace' font-size='11'>\n<rect width='{0}' height='{1}' "
        "fill='white'/>\n{2}</svg>\n",
        width, bottom, body_);
  }

  /// Returns its height.
  pixels draw_rack(const plan::rack& rack, pixels x, pixels y) {
    const pixels height = row_height * (std::ssize(rack.hosts) + 1) + margin;
    body_ += fmt::format(
        "<rect x='{}' y='{}' width='{}' height='{}' rx='4' fill='#f4f4f4' stroke='#777'{}/>\n", x,
        y, box_width_, height, rack.is_domain ? "" : " stroke-dasharray='4'");
    x += margin / 2;
    y += margin / 2;
    write(x, y + 10, label_of(rack), " font-weight='bold'");
    for (const auto& host : rack.hosts) {
      y += row_height;
      write(x, y + 12, plan_.slots[host[0]].host);
      for (int at = 0; const int each : host)
        draw_slot(each, x + name_width_ + cell_width_ * at++, y);
    }
    return height;
  }

  void draw_slot(int number, pixels x, pixels y) {
    const int rank = plan_.rank_of[number];
    const bool has_moved = plan_.moved && std::ranges::binary_search(*plan_.moved, rank);
    std::string_view stroke = rank < 0 ? "#bbb" : "none";
    if (has_moved) stroke = "black";
    body_ += fmt::format(
        "<rect class='{}' x='{}' y='{}' width='{}' height='{}' fill='{}' stroke='{}'/>\n",
        rank < 0 ? "spare" : "rank", x, y, cell_width_ - 2, row_height - 2,
        rank < 0 ? "white" : colours[rank / group_ % colours.size()], stroke);
    if (rank >= 0)
      write(x + cell_width_ / 2 - 1, y + 12, fmt::to_string(rank), " text-anchor='middle'");
  }

  const plan& plan_;
  std::vector<plan::rack> racks_;
  std::string body_;
  int group_;
  pixels cell_width_ = 0;
  pixels name_width_ = 0;
  pixels box_width_ = 0;
};

}  // namespace placing
