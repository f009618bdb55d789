#include "inspection/heap.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "core/process.h"

namespace py = pybind11;

namespace cudaviz::heap {
namespace {

constexpr int64_t kNoNode = -1;

// Open addressing, since std::unordered_map allocates for each of a million entries.
class NodeTable {
 public:
  explicit NodeTable(size_t expected) {
    while (size_t{1} << bits_ < 2 * expected) ++bits_;
    slots_.resize(size_t{1} << bits_);
  }

  int64_t find(PyObject* object) { return slot_of(object).node; }

  void add(PyObject* object, int64_t node) {
    if (2 * ++used_ > slots_.size()) grow();
    slot_of(object) = {object, node};
  }

 private:
  struct Slot {
    PyObject* object = nullptr;
    int64_t node = kNoNode;
  };

  Slot& slot_of(PyObject* object) {
    size_t at = reinterpret_cast<uintptr_t>(object) * kMixer >> (64 - bits_);
    while (slots_[at].object && slots_[at].object != object) at = (at + 1) & (slots_.size() - 1);
    return slots_[at];
  }

  void grow() {
    std::vector<Slot> old(size_t{1} << ++bits_);
    old.swap(slots_);
    for (const Slot& slot : old) {
      if (slot.object) slot_of(slot.object) = slot;
    }
  }

  int bits_ = 10;
  size_t used_ = 0;
  std::vector<Slot> slots_;
};

Nodes as_array(const std::vector<int64_t>& values) { return Nodes(values.size(), values.data()); }

class Walk {
 public:
  Walk(py::list objects, const py::list& leaves) : objects_(objects), table_(objects.size()) {
    for (py::handle type : leaves) leaves_.push_back(reinterpret_cast<PyTypeObject*>(type.ptr()));
    for (int64_t node = 0; node < size(); ++node) table_.add(at(node), node);
  }

  int64_t size() const { return PyList_GET_SIZE(objects_.ptr()); }

  // kNoNode for an object that can lead nowhere.
  int64_t node_of(PyObject* object) {
    if (!PyObject_IS_GC(object) && !is_leaf(Py_TYPE(object))) return kNoNode;
    int64_t node = table_.find(object);
    if (node == kNoNode) {
      table_.add(object, node = size());
      objects_.append(py::handle(object));
    }
    return node;
  }

  // The result lasts until the next call.
  const std::vector<PyObject*>& referents(int64_t node, const py::function& elements) {
    PyObject* object = at(node);
    referents_.clear();
    // The collector does not look into NumPy arrays. This goes first, as it may let threads run.
    if (py::isinstance<py::array>(object)) {
      auto array = py::reinterpret_borrow<py::array>(object);
      if (py::object base = array.base()) {
        referents_.push_back(base.ptr());
      } else if (array.dtype().kind() == 'O') {
        held_elements_ = elements(array);
        for (py::handle element : held_elements_) referents_.push_back(element.ptr());
      }
    }
    if (traverseproc traverse = Py_TYPE(object)->tp_traverse; traverse && PyObject_IS_GC(object)) {
      traverse(object, note_referent, &referents_);
    }
    return referents_;
  }

 private:
  PyObject* at(int64_t node) const { return PyList_GET_ITEM(objects_.ptr(), node); }

  bool is_leaf(PyTypeObject* type) const {
    return std::find(leaves_.begin(), leaves_.end(), type) != leaves_.end();
  }

  static int note_referent(PyObject* referent, void* referents) {
    // Early releases of Python 3.12 report the dead objects on asyncio's free list. A reference to
    // one would free it a second time, which ties that list into an endless loop.
    if (referent && Py_REFCNT(referent) > 0) {
      static_cast<std::vector<PyObject*>*>(referents)->push_back(referent);
    }
    return 0;
  }

  py::list objects_, held_elements_;
  NodeTable table_;
  std::vector<PyTypeObject*> leaves_;
  std::vector<PyObject*> referents_;
};

std::vector<int64_t> nodes_of(Walk& walk, const py::list& objects) {
  std::vector<int64_t> nodes;
  for (py::handle object : objects) nodes.push_back(walk.node_of(object.ptr()));
  return nodes;
}

class NodeSet {
 public:
  explicit NodeSet(const std::vector<int64_t>& nodes) {
    for (int64_t node : nodes) {
      if (node == kNoNode) continue;
      members_.resize(std::max<size_t>(members_.size(), node + 1));
      members_[node] = true;
    }
  }

  bool has(size_t node) const { return node < members_.size() && members_[node]; }

 private:
  std::vector<bool> members_;
};

}  // namespace

py::tuple references(py::list objects, py::list roots, py::list muted, py::list leaves,
                     py::function elements) {
  Walk walk(objects, leaves);
  std::vector<int64_t> root_nodes = nodes_of(walk, roots), sources, targets;
  NodeSet is_root(root_nodes), is_muted(nodes_of(walk, muted));
  for (int64_t source = 0; source < walk.size(); ++source) {
    if (is_muted.has(source)) continue;
    for (PyObject* referent : walk.referents(source, elements)) {
      int64_t target = walk.node_of(referent);
      if (target == kNoNode || is_root.has(target)) continue;
      sources.push_back(source);
      targets.push_back(target);
    }
  }
  return py::make_tuple(as_array(sources), as_array(targets), as_array(root_nodes));
}

py::tuple group_edges(Nodes sources, Nodes targets, int64_t nodes) {
  auto source = sources.unchecked<1>(), target = targets.unchecked<1>();
  std::vector<int64_t> starts(nodes + 1);
  for (py::ssize_t edge = 0; edge < source.size(); ++edge) ++starts.at(source(edge) + 1);
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  Nodes first_edges = as_array(starts), grouped(source.size());
  int64_t* places = grouped.mutable_data();
  for (py::ssize_t edge = 0; edge < source.size(); ++edge) {
    places[starts[source(edge)]++] = target(edge);
  }
  return py::make_tuple(first_edges, grouped);
}

void spread(Nodes starts, Nodes targets, Nodes first, Flags seen, Nodes came_from) {
  auto start = starts.unchecked<1>(), target = targets.unchecked<1>();
  auto is_seen = seen.mutable_unchecked<1>();
  auto origin = came_from.mutable_unchecked<1>();
  std::vector<int64_t> queue;
  auto reach = [&](int64_t node, int64_t from) {
    if (is_seen(node)) return;
    is_seen(node) = true;
    origin(node) = from;
    queue.push_back(node);
  };
  for (py::ssize_t index = 0; index < first.size(); ++index) reach(first.at(index), kNoNode);
  for (size_t next = 0; next < queue.size(); ++next) {
    int64_t node = queue[next];
    for (int64_t edge = start(node); edge < start(node + 1); ++edge) reach(target(edge), node);
  }
}

}  // namespace cudaviz::heap
