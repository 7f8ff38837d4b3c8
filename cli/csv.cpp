#include "cli/csv.hpp"

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <limits>

#include "codegen/error.hpp"

// After <limits>, which it uses without including.
#define CSV_IO_NO_THREAD
#include <libfccp/csv.h>

namespace moejit::cli {
namespace {

constexpr std::size_t max_columns = 1000;

// The parser's own reader wants its columns fixed at compile time, so this uses the parts that it is made of.
Cells split(char* line) {
  using Quoting = io::double_quote_escape<',', '"'>;
  if (std::strchr(line, '\r') != nullptr) {
    throw Failure(Fault::invalid_argument, "it has a lone carriage return; save the file with LF or CRLF line ends");
  }
  Cells cells;
  for (bool more = true; more;) {
    if (cells.size() == max_columns) throw Failure(Fault::invalid_argument, "it has over {} columns", max_columns);
    char* begin = line;
    char* end = begin + (Quoting::find_next_column_end(begin) - begin);
    more = *end != '\0';
    line = end + 1;
    io::trim_chars<' ', '\t'>::trim(begin, end);
    Quoting::unescape(begin, end);
    io::trim_chars<' ', '\t'>::trim(begin, end);
    cells.emplace_back(begin, end);
  }
  return cells;
}

}  // namespace

void for_each_csv_row(const std::string& path, int max_rows, const std::function<void(const Cells&)>& visit) {
  std::optional<io::LineReader> reader;
  const auto place = [&] { return reader ? fmt::format("{}, line {}", path, reader->get_file_line()) : path; };
  try {
    if (std::filesystem::is_directory(path)) throw Failure(Fault::invalid_argument, "it is a folder; name a CSV file");
    reader.emplace(path);
    int rows = 0;
    while (char* line = reader->next_line()) {
      const Cells cells = split(line);
      if (std::ranges::all_of(cells, &std::string::empty)) continue;
      if (rows++ > max_rows) {
        throw Failure(Fault::invalid_argument, "there may be at most {} rows; make the file shorter", max_rows);
      }
      visit(cells);
    }
  } catch (const io::error::escaped_string_not_closed&) {
    throw Failure(Fault::invalid_argument, "{}: a quote is not closed; keep each row on one line", place());
  } catch (const std::exception& error) {
    throw Failure(Fault::invalid_argument, "{}: {}", place(), error.what());
  }
}

std::string csv_text(std::string text) {
  if (text.find_first_of("=+-@\t\r") == 0) text.insert(0, "'");
  if (text.find_first_of(",;\"\t\r\n") == std::string::npos) return text;
  std::string quoted = "\"";
  for (const char letter : text) quoted.append(letter == '"' ? 2 : 1, letter);
  return quoted + '"';
}

}  // namespace moejit::cli
