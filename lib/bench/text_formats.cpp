// The terminal and Markdown.
#include <fmt/core.h>

#include <algorithm>

#include "bench/formats.hpp"
#include "bench/table.hpp"
#include "report/style.hpp"
#include "sys/text.hpp"

namespace fst::bench {
namespace {

using Cells = std::vector<std::string>;

/// The titles and then the rows, with each column's cells equally wide.
std::vector<Cells> aligned(const Table& table) {
  std::vector<Cells> lines(1);
  for (const Column& column : table.columns) lines[0].push_back(column.title);
  lines.insert(lines.end(), table.rows.begin(), table.rows.end());
  for (std::size_t i = 0; i < table.columns.size(); ++i) {
    std::size_t width = 0;
    for (const Cells& line : lines) width = std::max(width, line[i].size());
    for (Cells& line : lines) {
      line[i].insert(table.columns[i].numeric ? 0 : line[i].size(), width - line[i].size(), ' ');
    }
  }
  return lines;
}

std::string terminal_table(const Table& table, const Style& style) {
  std::string out;
  for (Cells& cells : aligned(table)) {
    const bool titles = out.empty();
    for (std::size_t i = 0; i < cells.size() && !titles; ++i) {
      if (table.columns[i].title == "GB/s") cells[i] = style.bold(cells[i]);
    }
    std::string line = join(cells, "  ");
    line.erase(line.find_last_not_of(' ') + 1);
    out += fmt::format("\n  {}", titles ? style.dim(line) : line);
  }
  return table.rows.empty() ? "" : out + "\n";
}

std::string markdown_text(std::string_view text) {
  std::string out;
  for (const char c : text) {
    if (std::string_view("\\`*_[]<>|&~$").find(c) != std::string_view::npos) out += '\\';
    out += c;
  }
  return out;
}

std::string markdown_table(std::string_view title, Table table) {
  if (table.rows.empty()) return {};
  for (Cells& row : table.rows) std::ranges::transform(row, row.begin(), markdown_text);
  std::vector<Cells> lines = aligned(table);
  Cells rule;
  for (std::size_t i = 0; i < table.columns.size(); ++i) {
    const std::string dashes(std::max<std::size_t>(lines[0][i].size(), 2) - 1, '-');
    rule.push_back(table.columns[i].numeric ? dashes + ":" : ":" + dashes);
  }
  lines.insert(lines.begin() + 1, rule);
  std::string out = fmt::format("\n## {}\n\n", title);
  for (const Cells& cells : lines) out += fmt::format("| {} |\n", join(cells, " | "));
  return out;
}

}  // namespace

std::string to_text(const Results& results, bool color) {
  const Style style{color};
  std::string out;
  for (const auto& [label, text] : describe_setting(results)) {
    out += fmt::format("  {} {}\n", style.dim(fmt::format("{:<11}", label)), text);
  }
  for (const Table& table : {ceiling_table(results), case_table(results), rank_table(results)}) {
    out += terminal_table(table, style);
  }
  const auto notes = remarks(results);
  if (!notes.empty()) out += '\n';
  for (const std::string& note : notes) out += fmt::format("  {} {}\n", style.yellow("!"), note);
  for (const Finding& finding : results.verdict) {
    out += fmt::format("\n{}\n  {}\n  Best flags: {}\n", style.bold(finding.headline + "."), finding.detail,
                       style.green("fst-load " + finding.flags));
  }
  return out;
}

std::string to_markdown(const Results& results) {
  std::string out = "# fst-bench\n\n";
  for (const auto& [label, text] : describe_setting(results)) {
    out += fmt::format("- **{}**: {}\n", label, markdown_text(text));
  }
  out += markdown_table("Ceilings", ceiling_table(results));
  out += markdown_table("Cases", case_table(results));
  out += markdown_table("Ranks", rank_table(results));
  const auto notes = remarks(results);
  if (!notes.empty()) out += "\n## Remarks\n\n";
  for (const std::string& note : notes) out += fmt::format("- {}\n", markdown_text(note));
  out += "\n## Verdict\n";
  for (const Finding& finding : results.verdict) {
    out += fmt::format("\n**{}.** {} Best flags: `fst-load {}`\n", finding.headline, finding.detail,
                       finding.flags);
  }
  if (results.failure) out += fmt::format("\n**Failed:** {}\n", markdown_text(results.failure->what()));
  return out;
}

}  // namespace fst::bench
