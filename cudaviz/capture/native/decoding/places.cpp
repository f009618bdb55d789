#include "decoding/places.h"

#include "core/files.h"

namespace cudaviz {
namespace {

constexpr size_t kMostSourceCharacters = 500;
// Of a larger file, or once the others come to this much, only the lines that ran are kept.
constexpr size_t kMostTextBytes = 200'000, kMostBytesOfTexts = 2'000'000;

// As Python counts them.
std::vector<std::string_view> lines_of(std::string_view text) {
  if (text.substr(0, 3) == "\xEF\xBB\xBF") text.remove_prefix(3);
  std::vector<std::string_view> lines;
  while (!text.empty()) {
    lines.push_back(text.substr(0, text.find_first_of("\r\n")));
    text.remove_prefix(lines.back().size());
    text.remove_prefix(text.substr(0, 2) == "\r\n" ? 2 : !text.empty());
  }
  return lines;
}

std::string_view shortened(std::string_view line) {
  line = line.substr(0, line.find_last_not_of(" \t\f\v") + 1);
  for (size_t at = 0, characters = 0; at < line.size(); ++at) {
    characters += (line[at] & 0xC0) != 0x80;
    if (characters > kMostSourceCharacters) return line.substr(0, at);
  }
  return line;
}

}  // namespace

// Now, as the file may be edited long before anybody reads the trace.
void Places::read(const std::string& file, const std::vector<Place*>& places, Batch& batch) {
  std::string content = read_file(file);
  // Python knows the other encodings.
  if (content.empty() || as_utf8(content) != content) return;
  std::vector<std::string_view> lines = lines_of(content);
  Table& sources = batch["sources"];
  for (Place* place : places) {
    if (place->line < 1 || static_cast<size_t>(place->line) > lines.size()) continue;
    std::string text(shortened(lines[place->line - 1]));
    place->is_on_disk = !text.empty();
    if (!place->is_on_disk) continue;
    size_t row = sources.rows++;
    sources["file"].set_text(row, file);
    sources["line"].set(row, place->line);
    sources["text"].set_text(row, text);
  }

  bool fits = content.size() <= std::min(kMostTextBytes, kMostBytesOfTexts - text_bytes_);
  if (!fits || !files_with_text_.insert(file).second) return;
  text_bytes_ += content.size();
  std::string text;
  for (std::string_view line : lines) text.append(line).push_back('\n');
  Table& texts = batch["texts"];
  size_t row = texts.rows++;
  texts["file"].set_text(row, file);
  texts["text"].set_text(row, text);
}

uint32_t Places::site_of(const stacks::Frame& frame, uint32_t id) const {
  uint32_t site = nodes_.at(frame.parent).site;
  // multiprocessing starts a child with `python -c`, which is not the user's doing.
  if (nodes_[site].is_string && (ends_with(frame.file, "multiprocessing/spawn.py") ||
                                 ends_with(frame.file, "multiprocessing/forkserver.py"))) {
    site = 0;
  }
  // Libraries make code from strings, such as a dataclass's methods.
  bool is_generated = frame.file == "<string>" && site && !nodes_[site].is_string &&
                      (frame.parent != site || stacks::names_generated_code(frame.function));
  return frame.is_in_users_file && !is_generated ? id : site;
}

std::vector<Place> Places::add(const std::vector<stacks::Frame>& frames, Batch& batch) {
  std::vector<Place> fresh;
  Table table("stacks", frames.size());
  for (size_t row = 0; row < frames.size(); ++row) {
    const stacks::Frame& frame = frames[row];
    auto id = static_cast<uint32_t>(nodes_.size());
    uint32_t site = site_of(frame, id);
    nodes_.push_back({site, frame.file == "<string>"});
    std::string file = as_utf8(frame.file);
    table["id"].set(row, id);
    if (frame.parent) table["parent"].set(row, frame.parent);
    if (site) table["site"].set(row, site);
    table["file"].set_text(row, file);
    if (frame.line >= 0) table["line"].set(row, frame.line);
    table["function"].set_text(row, as_utf8(frame.function));
    if (frame.function_line >= 0) table["function_line"].set(row, frame.function_line);
    if (site == id && seen_.emplace(file, frame.line).second) {
      fresh.push_back({file, frame.line, false});
    }
  }
  batch.add(std::move(table));

  std::map<std::string, std::vector<Place*>> by_file;
  for (Place& place : fresh) by_file[place.file].push_back(&place);
  for (const auto& [file, places] : by_file) read(file, places, batch);
  return fresh;
}

}  // namespace cudaviz
