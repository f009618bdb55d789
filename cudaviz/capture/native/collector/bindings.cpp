#include "collector/bindings.h"

#include <pybind11/native_enum.h>

#include "binding_tools.h"
#include "collector/collector.h"
#include "collector/garbage.h"
#include "core/backlog.h"
#include "frames/bindings.h"

namespace py = pybind11;

namespace cudaviz {
namespace {

template <class Record>
std::vector<Record> as_vector(py::handle array) {
  auto records = array.cast<py::array_t<Record, py::array::c_style>>();
  return {records.data(), records.data() + records.size()};
}

// The GIL is let go only to wait, as getting it back from a busy thread takes 5 ms.
template <class Work>
auto locked(Work work) {
  if (auto held = Collector::try_lock()) return work();
  return without_gil([&] {
    auto held = Collector::lock();
    return work();
  });
}

void emit_rows(const py::dict& rows_by_frame) {
  if (!recording) return;
  for (const auto& [name, table] : batch_from(rows_by_frame).tables) emit(table);
  backlog::wait_for_room(backlog::Gil::may_be_released);
}

void bind_errands(py::module_& module) {
  garbage::prepare();
  py::class_<Errand, std::shared_ptr<Errand>>(module, "Errand")
      .def(py::init([](py::function function, int descriptor) {
             return std::make_shared<Errand>(function.ptr(), descriptor);
           }),
           py::arg("function"), py::arg("descriptor") = -1)
      .def(
          "wake", [](Errand& errand, double after_s) { return errand.wake(after_s * 1e9); },
          py::arg("after_s") = 0)
      .def(
          "wait",
          [](Errand& errand, std::optional<double> timeout_s) {
            return wait_interruptibly([&](int64_t ns) { return errand.wait(ns); }, timeout_s);
          },
          py::arg("timeout_s") = py::none())
      .def("close", &Errand::close);
  module.def("is_on_errand", errands::is_own_thread);
  module.def("restart_errands", errands::restart_in_forked_child);
  module.def("stop_errands", [] { without_gil(errands::stop_for_good); });
}

// The journals as they are, to keep as a fixture and to give to a decoder later.
py::dict drain() {
  Drain taken;
  taken.refill(false, false);
  py::list frames;
  for (const stacks::Frame& frame : taken.frames) {
    frames.append(py::make_tuple(frame.parent, as_utf8(frame.file), frame.line, frame.function));
  }
  using namespace py::literals;
  return py::dict("activities"_a = as_array(taken.activities), "calls"_a = as_array(taken.calls),
                  "memory"_a = as_array(taken.memory.changes),
                  "resources"_a = as_array(taken.resources), "names"_a = taken.names,
                  "frames"_a = frames);
}

Rows decode(Decoder& decoder, const py::dict& journals, int64_t now_ns) {
  Drain drain;
  drain.activities = as_vector<ActivityRecord>(journals["activities"]);
  drain.calls = as_vector<CallRecord>(journals["calls"]);
  drain.memory.changes = as_vector<MemoryRecord>(journals["memory"]);
  drain.resources = as_vector<ResourceRecord>(journals["resources"]);
  drain.names = journals["names"].cast<std::vector<std::string>>();
  using Frames = std::vector<std::tuple<uint32_t, std::string, int, std::string>>;
  for (auto& [parent, file, line, function] : journals["frames"].cast<Frames>()) {
    drain.frames.push_back({parent, file, function, line, kUnknown, true});
  }
  return as_rows(locked([&] { return decoder.decode(drain, now_ns).batch; }));
}

void bind_decoder(py::module_& module) {
  module.def("drain", drain);
  py::class_<Decoder, std::shared_ptr<Decoder>>(module, "Decoder")
      .def(py::init<int32_t, int64_t>())
      .def("decode", decode)
      .def("outstanding",
           [](Decoder& own) { return locked([&] { return as_rows(own.outstanding()); }); })
      .def("queued_kernels",
           [](Decoder& own) { return as_array(locked([&] { return own.queued_kernels(); })); })
      .def("pending_count",
           [](Decoder& own) { return locked([&] { return own.pairing.pending_count(); }); })
      .def("name",
           [](Decoder& own, size_t id) { return locked([&] { return own.rows.names.at(id); }); })
      .def("launches",
           [](Decoder& own, py::handle records) {
             Rows rows;
             std::vector<WorkRecord> work = as_vector<WorkRecord>(records);
             rows.newest.add(locked([&] { return own.rows.launches(work); }));
             return rows;
           })
      .def("user_frames",
           [](Decoder& own, uint32_t stack) {
             py::list frames;
             for (const auto& frame : locked([&] { return own.user_frames(stack); })) {
               frames.append(py::make_tuple(frame.file, frame.line, frame.function));
             }
             return frames;
           })
      .def("live_contexts", [](Decoder& own) {
        std::map<int64_t, int64_t> handles;
        for (const auto& [id, context] : locked([&] { return own.resources.live_contexts; })) {
          handles[id] = context.handle;
        }
        return handles;
      });
}

// All of one moment.
struct Reading {
  size_t lost, untimed, bytes;
  int64_t start_ns, end_ns;
  size_t skipped = 0;
  Rows unread{}, kept{}, outstanding{};
  // From the recording, and from `kept`.
  std::map<std::string, int64_t> dropped{}, kept_dropped{};
};

// After the last, the sink keeps and writes nothing, and its rows are only there to be read.
enum class Extent { unread, lasting, newest, kept, handed_over };

Reading read_sink(Sink& sink, Extent extent, bool goes_on_reading, Decoder* decoder) {
  return locked([&] {
    Reading reading{sink.lost, sink.untimed, sink.outside_bytes, sink.start_ns, sink.end_ns};
    if (sink.is_reader_behind()) backlog::set(backlog::kReader, false);
    reading.skipped = std::exchange(sink.skipped, 0);
    if (sink.unread) reading.unread = std::move(*sink.unread);
    sink.unread = goes_on_reading ? std::optional(Rows{}) : std::nullopt;
    if (decoder) reading.outstanding = as_rows(sink.own_share(decoder->outstanding()));
    if (!sink.store) return reading;
    const Store& store = extent == Extent::newest && sink.newest ? *sink.newest : *sink.store;
    if (extent != Extent::unread) reading.kept = store.copy(extent != Extent::lasting);
    reading.kept_dropped = store.dropped.figures();
    reading.dropped = sink.store->dropped.figures();
    reading.bytes = sink.store->bytes();
    if (extent == Extent::handed_over) sink.store.reset(), sink.newest.reset(), sink.spool.reset();
    return reading;
  });
}

void bind_sink(py::module_& module) {
  py::native_enum<Extent>(module, "Extent", "enum.IntEnum")
      .value("unread", Extent::unread)
      .value("lasting", Extent::lasting)
      .value("newest", Extent::newest)
      .value("kept", Extent::kept)
      .value("handed_over", Extent::handed_over)
      .finalize();
  py::class_<Reading>(module, "Reading")
      .def_readonly("unread", &Reading::unread)
      .def_readonly("kept", &Reading::kept)
      .def_readonly("outstanding", &Reading::outstanding)
      .def_readonly("dropped", &Reading::dropped)
      .def_readonly("kept_dropped", &Reading::kept_dropped)
      .def_readonly("skipped", &Reading::skipped)
      .def_readonly("lost", &Reading::lost)
      .def_readonly("untimed", &Reading::untimed)
      .def_readonly("bytes", &Reading::bytes)
      .def_readonly("start_ns", &Reading::start_ns)
      .def_readonly("end_ns", &Reading::end_ns);
  py::class_<Spool, std::shared_ptr<Spool>>(module, "Spool")
      .def(py::init<>())
      .def("add", [](Spool& own, const py::dict& rows) { own.add(batch_from(rows)); })
      .def("is_refused", [](Spool& own) { return own.is_refused.load(); })
      .def("write_to", [](Spool& own, int file) { without_gil([&] { own.write_to(file); }); })
      .def("stop_writing",
           [](Spool& own) { return without_gil([&] { return own.stop_writing(); }); })
      .def("take_unwritten",
           [](Spool& own) { return py::bytes(without_gil([&] { return own.take_unwritten(); })); });
  py::class_<Sink, std::shared_ptr<Sink>>(module, "Sink")
      .def(py::init<size_t, bool, size_t>())
      .def("read", read_sink)
      .def("set_spool",
           [](Sink& own, std::shared_ptr<Spool> spool) { locked([&] { own.spool = spool; }); })
      .def("keep_newest",
           [](Sink& own, size_t max_bytes) {
             locked([&] {
               own.newest.reset();
               if (own.store && max_bytes) own.newest.emplace(*own.store, max_bytes);
             });
           })
      .def("set_watched", [](Sink& own, bool is) { locked([&] { own.is_watched = is; }); })
      .def("set_gpu_unseen", [](Sink& own, bool is) {
        locked([&] {
          if (own.store) own.store->is_gpu_unseen = is;
        });
      });
  // Apart from any recording, so that it can be held equal to live/store.py.
  py::class_<Store>(module, "Store")
      .def(py::init<int32_t, int64_t, size_t>())
      .def("add",
           [](Store& own, const py::dict& rows) {
             without_gil([&, batch = batch_from(rows)] { own.add(batch); });
           })
      .def("pack", &Store::pack)
      .def("drop_oldest", &Store::drop_oldest)
      .def("dropped", [](const Store& own) { return own.dropped.figures(); })
      .def("copy", [](const Store& own) { return own.copy(true); });
}

py::dict collect(Collector& collector, bool is_final) {
  std::vector<WorkRecord> kernels;
  News news = without_gil([&] {
    News taken = collector.collect(is_final);
    kernels.assign(taken.kernels.begin(), taken.kernels.end());
    return taken;
  });
  if (!news.failure.empty()) throw std::runtime_error(news.failure);
  py::list functions, places;
  for (const FunctionRecord& each : news.functions) {
    functions.append(
        py::make_tuple(each.id, each.users_module, each.name, each.local_bytes, each.carveout));
  }
  for (const Place& each : news.places) {
    places.append(py::make_tuple(each.file, each.line, each.is_on_disk));
  }
  using namespace py::literals;
  return py::dict("kernels"_a = as_array(std::move(kernels)), "functions"_a = functions,
                  "long_functions"_a = news.long_functions, "places"_a = places,
                  "refusals"_a = as_array(std::move(news.refusals)), "mappings"_a = news.mappings,
                  "suspects"_a = news.suspects, "gpu_children"_a = news.gpu_children);
}

py::tuple fault_clues(Collector& collector) {
  Clues clues = locked([&] { return collector.clues; });
  std::vector<WorkRecord> unfinished(clues.untimed.begin(), clues.untimed.end());
  for (const WorkRecord& queued : locked([&] { return collector.decoder->queued_kernels(); })) {
    unfinished.push_back(queued);
  }
  return py::make_tuple(as_array(std::move(unfinished)), clues.waited_streams,
                        clues.waited_contexts);
}

}  // namespace

void bind_collector(py::module_& module) {
  bind_frames(module);
  bind_errands(module);
  bind_decoder(module);
  bind_sink(module);
  module.def("emit", emit_rows);
  module.def("note_readers_progress", [] { ++backlog::readers_progress; });
  module.def("name_thread", [](int32_t thread, std::string name) {
    if (recording) name_thread(thread, std::move(name));
  });
  py::class_<ProcessTree>(module, "ProcessTree")
      .def(py::init<>())
      .def("descendants", &ProcessTree::descendants);
  py::class_<GpuChildren>(module, "GpuChildren").def(py::init<>()).def("look", &GpuChildren::look);
  using Joining = const std::shared_ptr<Sink>&;
  py::class_<Collector>(module, "Collector")
      .def(py::init<std::shared_ptr<Errand>, std::shared_ptr<Errand>>())
      .def_readonly("decoder", &Collector::decoder)
      .def("collect", collect)
      .def("store_emitted", [](Collector& own) { without_gil([&] { own.store_emitted(); }); })
      .def("fault_clues", fault_clues)
      .def("first_stack",
           [](Collector& own) { return locked([&] { return own.clues.first_stack; }); })
      .def("live_memory",
           [](Collector& own) { return without_gil([&] { return as_rows(own.live_memory()); }); })
      .def("join",
           [](Collector& own, Joining sink, const py::dict& rows) {
             without_gil([&, state = batch_from(rows)] { own.join(sink, state); });
           })
      .def("leave", [](Collector& own, Joining sink) { without_gil([&] { own.leave(sink); }); })
      .def("watch_children", &Collector::watch_children)
      .def("look_for_children", &Collector::look_for_children)
      .def("stop", [](Collector& own) { without_gil([&] { own.stop(); }); });
}

}  // namespace cudaviz
