#include "frames/bindings.h"

#include "binding_tools.h"
#include "frames/arrow.h"

namespace py = pybind11;

namespace cudaviz {
namespace {

// A name, a type and the labels.
using ColumnFacts = std::tuple<std::string, int, std::vector<std::string>>;
using Names = std::vector<std::string>;
using FrameFacts =
    std::tuple<std::string, std::vector<ColumnFacts>, Names, Names, bool, std::string>;

void describe_frames(const std::vector<FrameFacts>& facts) {
  std::vector<FrameSpec> frames;
  for (const auto& [name, columns, times, key, is_bounded, arrow_schema] : facts) {
    FrameSpec& frame =
        frames.emplace_back(FrameSpec{name, {}, times, key, is_bounded, arrow_schema});
    for (const auto& [column, type, labels] : columns) {
      frame.columns.push_back({column, static_cast<ColumnType>(type), labels});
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

py::dict arrays_of(const Rows& rows) {
  // Getting the GIL back from a busy thread takes 5 ms.
  auto unpack = [&] { return arrow::frames_of(rows); };
  std::vector<arrow::Frame> frames = rows.count() > 10'000 ? without_gil(unpack) : unpack();
  py::dict by_frame;
  for (arrow::Frame& frame : frames) {
    py::list columns;
    for (arrow::Array& column : frame.columns) columns.append(as_tuple(column));
    by_frame[frame.spec->name.c_str()] = columns;
  }
  return by_frame;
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
        return py::buffer_info(reinterpret_cast<uint8_t*>(buffer.data()), buffer.size(), true);
      });
  py::class_<Rows>(module, "Rows").def("arrays", arrays_of);
}

}  // namespace cudaviz
