// Who refers to whom in Python's heap. cudaviz/inspection/holders/graph.py gives it meaning.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

namespace cudaviz::heap {

using Nodes = pybind11::array_t<int64_t, pybind11::array::c_style>;
using Flags = pybind11::array_t<bool, pybind11::array::c_style>;

// Every reference among `objects`, as (sources, targets, the nodes of `roots`). A node is a place
// in `objects`, which gains the containers and the instances of `leaves` that it lacked. Nothing
// leads into a root or out of a muted object. `elements` lists what a NumPy object array holds.
pybind11::tuple references(pybind11::list objects, pybind11::list roots, pybind11::list muted,
                           pybind11::list leaves, pybind11::function elements);

// The edges grouped by source, as (starts, targets): a node's run from starts[node].
pybind11::tuple group_edges(Nodes sources, Nodes targets, int64_t nodes);

// Searches breadth first from `first`, noting in `came_from` how each unseen node was reached.
void spread(Nodes starts, Nodes targets, Nodes first, Flags seen, Nodes came_from);

}  // namespace cudaviz::heap
