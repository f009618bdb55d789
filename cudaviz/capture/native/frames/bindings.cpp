#include "frames/bindings.h"

#include "binding_tools.h"
#include "frames/arrow.h"
#include "frames/viewer_columns.h"

namespace py = pybind11;

namespace cudaviz {
namespace {

// A name, a type, how it is sent, and the labels.
using ColumnFacts = std::tuple<std::string, int, int, std::vector<std::string>>;
using Names = std::vector<std::string>;
using FrameFacts =
    std::tuple<std::string, std::vector<ColumnFacts>, Names, Names, bool, std::string>;

void describe_frames(const std::vector<FrameFacts>& facts) {
  std::vector<FrameSpec> frames;
  for (const auto& [name, columns, times, key, is_bounded, arrow_schema] : facts) {
    FrameSpec& frame =
        frames.emplace_back(FrameSpec{name, {}, times, key, is_bounded, arrow_schema});
    for (const auto& [column, type, sending, labels] : columns) {
      frame.columns.push_back(
          {column, static_cast<ColumnType>(type), static_cast<Sending>(sending), labels});
    }
  }
  schema::describe(std::move(frames));
}

int64_t integer_from(py::handle value) {
  return py::int_(py::reinterpret_borrow<py::object>(value)).cast<int64_t>();
}

// A file's name need not be valid Unicode.
std::string text_from(py::handle value) {
  auto bytes =
      py::reinterpret_steal<py::bytes>(PyUnicode_AsEncodedString(value.ptr(), "utf-8", "replace"));
  if (!bytes) throw py::error_already_set();
  return bytes;
}

void add_row(Table& table, const py::dict& values) {
  size_t row = table.rows++;
  for (auto [name, value] : values) {
    size_t at = table.spec->index(name.cast<std::string_view>());
    if (value.is_none()) continue;
    Column& column = table.columns[at];
    if (const ColumnSpec& spec = table.spec->columns[at]; spec.type == ColumnType::ints) {
      std::vector<int64_t> items;
      for (py::handle item : value) items.push_back(integer_from(item));
      column.set_text(row, {reinterpret_cast<char*>(items.data()), items.size() * sizeof(int64_t)});
    } else if (spec.has_texts()) {
      column.set_text(row, text_from(value));
    } else {
      column.set(row, integer_from(value));
    }
  }
}

py::tuple as_tuple(arrow::Array& array) {
  py::list buffers;
  for (arrow::Buffer& buffer : array.buffers) buffers.append(py::cast(std::move(buffer)));
  if (!array.nulls) buffers[0] = py::none();
  py::object child = array.child ? py::object(as_tuple(*array.child)) : py::none();
  return py::make_tuple(array.length, array.nulls, buffers, child);
}

// Getting the GIL back from a busy thread takes 5 ms, so a few rows are not worth giving it up.
template <class Work>
auto on_rows(size_t count, Work work) {
  constexpr size_t kFewRows = 2000;
  return count > kFewRows ? without_gil(work) : work();
}

py::dict counts_of(const Rows& rows) {
  py::dict counts;
  for (const auto& [spec, parts] : rows.by_frame()) counts[spec->name.c_str()] = parts.rows;
  return counts;
}

py::list arrays_of(const Rows& rows, std::string_view name) {
  const FrameSpec& spec = schema::frame(name);
  Rows::Parts parts = rows.by_frame()[&spec];
  arrow::Frame frame = on_rows(parts.rows, [&] { return arrow::frame_of(spec, parts); });
  py::list columns;
  for (arrow::Array& column : frame.columns) columns.append(as_tuple(column));
  return columns;
}

py::dict described(const viewer::SentColumn& column) {
  using namespace py::literals;
  py::dict facts("codec"_a = "packed", "at"_a = column.at, "planes"_a = column.planes,
                 "least"_a = column.least, "bound"_a = column.bound);
  if (column.valid) facts["valid"] = *column.valid;
  if (column.first) facts["first"] = *column.first;
  if (column.spec->has_texts()) facts["labels"] = column.labels;
  return facts;
}

py::tuple viewer_columns_of(const Rows& rows, int64_t origin_ns) {
  using namespace py::literals;
  auto sent = on_rows(rows.count(), [&] { return viewer::columns_of(rows, origin_ns); });
  py::dict frames;
  for (const viewer::SentFrame& frame : sent.frames) {
    py::dict columns;
    for (const auto& column : frame.columns) columns[column.spec->name.c_str()] = described(column);
    frames[frame.spec->name.c_str()] = py::dict("length"_a = frame.rows, "columns"_a = columns);
  }
  return py::make_tuple(frames, sent.body_bytes, py::bytes(sent.deflated_body));
}

}  // namespace

Batch batch_from(const py::dict& rows_by_frame) {
  Batch batch;
  for (auto [frame, rows] : rows_by_frame) {
    Table& table = batch[frame.cast<std::string_view>()];
    for (py::handle row : rows) add_row(table, row.cast<py::dict>());
  }
  return batch;
}

void bind_frames(py::module_& module) {
  module.def("describe_frames", describe_frames);
  py::class_<arrow::Buffer>(module, "Buffer", py::buffer_protocol())
      .def_buffer([](arrow::Buffer& buffer) {
        return py::buffer_info(reinterpret_cast<uint8_t*>(buffer.data()), buffer.size());
      });
  py::class_<Rows>(module, "Rows")
      .def("counts", counts_of)
      .def("pieces", &Rows::pieces)
      .def("arrays", arrays_of)
      .def("viewer_columns", viewer_columns_of)
      .def("__add__", [](Rows earlier, const Rows& later) {
        earlier.append(later);
        return earlier;
      });
}

}  // namespace cudaviz
