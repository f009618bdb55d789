#include "decoding/columns.h"

#include <cstring>
#include <set>

#include "core/process.h"

namespace py = pybind11;

namespace cudaviz::columns {
namespace {

template <class Value, class Visit>
void each_as(const py::array& field, Visit visit) {
  const char* at = static_cast<const char*>(field.data());
  for (py::ssize_t row = 0, rows = field.size(), stride = field.strides(0); row < rows; ++row) {
    Value value;
    std::memcpy(&value, at + row * stride, sizeof value);
    visit(row, static_cast<int64_t>(value));
  }
}

template <class Visit>
void each(const py::array& field, Visit visit) {
  char kind = field.dtype().kind();
  py::ssize_t size = field.ndim() == 1 ? field.itemsize() : 0;
  if (kind == 'i' && size == 8) return each_as<int64_t>(field, visit);
  if (kind == 'i' && size == 4) return each_as<int32_t>(field, visit);
  if (kind == 'i' && size == 2) return each_as<int16_t>(field, visit);
  if (kind == 'u' && size == 4) return each_as<uint32_t>(field, visit);
  if ((kind == 'u' || kind == 'b') && size == 1) return each_as<uint8_t>(field, visit);
  throw std::invalid_argument("not a field of the recorder's records");
}

py::bytes filled_bytes(size_t size, int fill) {
  py::bytes bytes(nullptr, size);
  std::memset(PyBytes_AS_STRING(bytes.ptr()), fill, size);
  return bytes;
}

// `convert` gives each value as it is stored, or nothing for null.
template <int bits, class Convert>
py::tuple build(const py::array& field, Convert convert) {
  size_t rows = field.size(), nulls = 0;
  py::bytes validity = filled_bytes((rows + 7) / 8, 0xFF);
  py::bytes values = filled_bytes((rows * bits + 7) / 8, 0);
  char *valid = PyBytes_AS_STRING(validity.ptr()), *out = PyBytes_AS_STRING(values.ptr());
  each(field, [&](size_t row, int64_t raw) {
    std::optional<int64_t> value = convert(raw);
    if (!value) {
      valid[row / 8] &= ~(1 << row % 8);
      ++nulls;
    } else if constexpr (bits == 1) {
      out[row / 8] |= (*value != 0) << row % 8;
    } else {
      std::conditional_t<bits == 32, int32_t, int64_t> stored = *value;
      std::memcpy(out + row * sizeof stored, &stored, sizeof stored);
    }
  });
  return py::make_tuple(nulls ? py::object(validity) : py::none(), values, nulls);
}

}  // namespace

py::tuple plain(py::array field, int bits, std::optional<int64_t> blank) {
  auto convert = [blank](int64_t value) {
    return value == blank ? std::nullopt : std::optional(value);
  };
  if (bits == 1) return build<1>(field, convert);
  return bits == 32 ? build<32>(field, convert) : build<64>(field, convert);
}

py::tuple recoded(py::array field, const std::unordered_map<int64_t, int32_t>& codes) {
  auto last = codes.end();
  return build<32>(field, [&](int64_t value) -> std::optional<int64_t> {
    if (last == codes.end() || last->first != value) last = codes.find(value);
    if (last == codes.end() || last->second < 0) return std::nullopt;
    return last->second;
  });
}

std::vector<int64_t> distinct(py::array field) {
  std::set<int64_t> seen;
  std::optional<int64_t> last;
  each(field, [&](size_t, int64_t value) {
    if (value != last) seen.insert(*(last = value));
  });
  return {seen.begin(), seen.end()};
}

py::array rows_between(py::array records, py::array field, int64_t low, int64_t high) {
  if (records.ndim() != 1 || records.size() != field.size()) {
    throw std::invalid_argument("the field is not of these records");
  }
  std::vector<py::ssize_t> rows;
  each(field, [&](py::ssize_t row, int64_t value) {
    if (low <= value && value <= high) rows.push_back(row);
  });
  ScopedIncrement quiet(this_thread().quiet);
  py::array chosen(records.dtype(), static_cast<py::ssize_t>(rows.size()));
  size_t size = records.itemsize();
  for (size_t index = 0; index < rows.size(); ++index) {
    std::memcpy(static_cast<char*>(chosen.mutable_data()) + index * size,
                static_cast<const char*>(records.data()) + rows[index] * records.strides(0), size);
  }
  return chosen;
}

}  // namespace cudaviz::columns
