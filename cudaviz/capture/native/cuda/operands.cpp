#include "cuda/operands.h"

#include <algorithm>
#include <cstring>
#include <set>
#include <unordered_map>

#include "core/peek.h"
#include "kernels/handle_cache.h"

namespace cudaviz::operands {
namespace {

// Of a kernel's parameters.
using Sizes = std::u16string;

constexpr size_t kWord = sizeof(int64_t);
// Outside these lie the counts, strides and floating-point numbers that most words are.
constexpr int64_t kLowestAddress = 1 << 20, kHighestAddress = 1LL << 57;
constexpr size_t kLargestTableBytes = 1 << 20, kTableHeadBytes = 512;
constexpr int16_t kTarget = 0, kSource = 1;

struct Known {
  LeafMutex mutex;
  // Never emptied, as threads keep views of them. Few kernels differ in these.
  std::set<Sizes> sizes;
  std::unordered_map<CUgraphExec, Addresses> graphs;
};
Known& known = *new Known;
auto& sizes_by_handle = *new HandleCache<std::u16string_view>;
std::atomic<bool> is_allowed{true};

void add(Addresses& found, const void* address, int16_t argument) {
  found.push_back({reinterpret_cast<intptr_t>(address), argument});
}

void add(Addresses& found, CUdeviceptr address, int16_t argument) {
  found.push_back({static_cast<int64_t>(address), argument});
}

HOT void add_words(Addresses& found, const void* bytes, size_t size, int16_t argument) {
  for (size_t offset = 0; offset + kWord <= size; offset += kWord) {
    int64_t word;
    std::memcpy(&word, static_cast<const char*>(bytes) + offset, kWord);
    if (word >= kLowestAddress && word < kHighestAddress) found.push_back({word, argument});
  }
}

// CuPy passes an array as its address, its size, its shape and its strides. A broadcast axis has a
// stride of 0, and adds no elements.
int64_t distinct_elements(const void* parameter, size_t size) {
  if (size < 4 * kWord || size % (2 * kWord)) return kUnknown;
  const auto* words = static_cast<const uint64_t*>(parameter);
  size_t axes = size / (2 * kWord) - 1;
  uint64_t all = 1, distinct = 1;
  for (size_t axis = 0; axis < axes; ++axis) {
    all *= words[2 + axis];
    if (words[2 + axes + axis]) distinct *= words[2 + axis];
  }
  return all && all == words[1] && distinct <= all ? static_cast<int64_t>(distinct) : kUnknown;
}

// A launch takes either kind of handle, and each has a question of its own.
Sizes ask_for_sizes(CUfunction function) {
  Sizes sizes;
  size_t offset, size;
  while (!driver.cuFuncGetParamInfo(function, sizes.size(), &offset, &size)) sizes.push_back(size);
  if (!sizes.empty()) return sizes;
  auto kernel = reinterpret_cast<CUkernel>(function);
  while (!driver.cuKernelGetParamInfo(kernel, sizes.size(), &offset, &size)) sizes.push_back(size);
  return sizes;
}

HOT void add_parameters(Addresses& found, CUfunction function, void** parameters) {
  std::u16string_view sizes = sizes_by_handle.get(function, [=]() -> std::u16string_view {
    Sizes asked = ask_for_sizes(function);
    std::lock_guard lock(known.mutex);
    return *known.sizes.insert(std::move(asked)).first;
  });
  for (size_t index = 0; index < sizes.size(); ++index) {
    size_t first = found.size(), size = sizes[index];
    add_words(found, parameters[index], size, static_cast<int16_t>(index));
    if (found.size() > first) found[first].elements = distinct_elements(parameters[index], size);
  }
}

// The parameters come one by one, or packed in a buffer that `extra` describes.
void add_kernel(Addresses& found, CUfunction function, void** parameters, void** extra) {
  if (parameters) return add_parameters(found, function, parameters);
  const void* buffer = nullptr;
  size_t size = 0;
  for (; extra && *extra != CU_LAUNCH_PARAM_END; extra += 2) {
    if (*extra == CU_LAUNCH_PARAM_BUFFER_POINTER) buffer = extra[1];
    if (*extra == CU_LAUNCH_PARAM_BUFFER_SIZE) size = *static_cast<size_t*>(extra[1]);
  }
  if (buffer) add_words(found, buffer, size, kUnknown);
}

template <class Copy>
void add_described_copy(Addresses& found, const Copy& copy) {
  if (copy.dstMemoryType == CU_MEMORYTYPE_HOST)
    add(found, copy.dstHost, kTarget);
  else if (copy.dstMemoryType != CU_MEMORYTYPE_ARRAY)
    add(found, copy.dstDevice, kTarget);
  if (copy.srcMemoryType == CU_MEMORYTYPE_HOST)
    add(found, copy.srcHost, kSource);
  else if (copy.srcMemoryType != CU_MEMORYTYPE_ARRAY)
    add(found, copy.srcDevice, kSource);
}

void add_batch(Addresses& found, const cuMemcpyBatchAsync_v2_params& batch) {
  for (size_t index = 0; index < batch.count; ++index) {
    add(found, batch.dsts[index], kTarget);
    add(found, batch.srcs[index], kSource);
  }
}

void add_batch(Addresses& found, const cuMemcpy3DBatchAsync_v2_params& batch) {
  for (const auto* copy = batch.opList; copy < batch.opList + batch.numOps; ++copy) {
    for (const auto& [end, argument] : {std::pair(copy->dst, kTarget), {copy->src, kSource}}) {
      if (end.type == CU_MEMCPY_OPERAND_TYPE_POINTER) add(found, end.op.ptr.ptr, argument);
    }
  }
}

void add_resource(Addresses& found, const CUDA_RESOURCE_DESC& resource) {
  if (resource.resType == CU_RESOURCE_TYPE_LINEAR) add(found, resource.res.linear.devPtr, kUnknown);
  if (resource.resType == CU_RESOURCE_TYPE_PITCH2D) {
    add(found, resource.res.pitch2D.devPtr, kUnknown);
  }
}

// The driver does not give out the bodies of conditional nodes.
void add_graph(Addresses& found, CUgraph graph) {
  size_t count = 0;
  if (driver.cuGraphGetNodes(graph, nullptr, &count) || !count) return;
  std::vector<CUgraphNode> nodes(count);
  if (driver.cuGraphGetNodes(graph, nodes.data(), &count)) return;
  for (CUgraphNode node : nodes) {
    CUgraphNodeType type;
    if (driver.cuGraphNodeGetType(node, &type)) continue;
    if (CUDA_KERNEL_NODE_PARAMS kernel{};
        type == CU_GRAPH_NODE_TYPE_KERNEL && !driver.cuGraphKernelNodeGetParams_v2(node, &kernel)) {
      CUfunction function = kernel.func ? kernel.func : reinterpret_cast<CUfunction>(kernel.kern);
      add_kernel(found, function, kernel.kernelParams, kernel.extra);
    } else if (CUDA_MEMCPY3D copy{}; type == CU_GRAPH_NODE_TYPE_MEMCPY &&
                                     !driver.cuGraphMemcpyNodeGetParams(node, &copy)) {
      add_described_copy(found, copy);
    } else if (CUDA_MEMSET_NODE_PARAMS fill{}; type == CU_GRAPH_NODE_TYPE_MEMSET &&
                                               !driver.cuGraphMemsetNodeGetParams(node, &fill)) {
      add(found, fill.dst, kTarget);
    } else if (CUgraph child; type == CU_GRAPH_NODE_TYPE_GRAPH &&
                              !driver.cuGraphChildGraphNodeGetGraph(node, &child)) {
      add_graph(found, child);
    }
  }
}

template <class Parameters>
const Parameters& as(const void* parameters) {
  return *static_cast<const Parameters*>(parameters);
}

}  // namespace

bool are_recorded() {
  return is_allowed && driver.cuFuncGetParamInfo && driver.cuKernelGetParamInfo;
}

void allow(bool on) { is_allowed = on; }

HOT Addresses of_call(const DriverCall& call, const void* parameters) {
  Addresses found;
  found.reserve(8);
  const auto* words = static_cast<const CUdeviceptr*>(parameters);
  switch (call.given) {
    case Given::nothing:
      break;
    case Given::kernel: {
      const auto& launch = as<cuLaunchKernel_params>(parameters);
      add_kernel(found, launch.f, launch.kernelParams, launch.extra);
      break;
    }
    case Given::cooperative_kernel: {
      const auto& launch = as<cuLaunchCooperativeKernel_params>(parameters);
      add_kernel(found, launch.f, launch.kernelParams, nullptr);
      break;
    }
    case Given::configured_kernel: {
      const auto& launch = as<cuLaunchKernelEx_params>(parameters);
      add_kernel(found, launch.f, launch.kernelParams, launch.extra);
      break;
    }
    case Given::graph: {
      std::lock_guard lock(known.mutex);
      auto graph = known.graphs.find(as<CUgraphExec>(parameters));
      if (graph != known.graphs.end()) found = graph->second;
      break;
    }
    case Given::target:
      add(found, words[0], kTarget);
      break;
    case Given::target_and_source:
      add(found, words[0], kTarget);
      add_words(found, words + 1, 2 * kWord, kSource);
      break;
    case Given::plane:
      add_described_copy(found, *as<const CUDA_MEMCPY2D*>(parameters));
      break;
    case Given::volume:
      add_described_copy(found, *as<const CUDA_MEMCPY3D*>(parameters));
      break;
    case Given::peer_volume:
      add_described_copy(found, *as<const CUDA_MEMCPY3D_PEER*>(parameters));
      break;
    case Given::batch:
      add_batch(found, as<cuMemcpyBatchAsync_v2_params>(parameters));
      break;
    case Given::volume_batch:
      add_batch(found, as<cuMemcpy3DBatchAsync_v2_params>(parameters));
      break;
    case Given::exported:
      add(found, as<cuIpcGetMemHandle_params>(parameters).dptr, kUnknown);
      break;
    case Given::resource:
      add_resource(found, *as<cuTexObjectCreate_params>(parameters).pResDesc);
      break;
  }
  return found;
}

Addresses in_upload(const void* host, size_t bytes) {
  Addresses found;
  if (bytes % kWord || bytes > kLargestTableBytes) return found;
  // Most uploads are data, which their first words show.
  for (size_t size : {std::min(bytes, kTableHeadBytes), bytes}) {
    std::vector<char> data(size);
    iovec place{const_cast<void*>(host), size};
    found.clear();
    if (peek(getpid(), &place, 1, data.data(), size)) add_words(found, data.data(), size, kUnknown);
    live_memory::keep_those_in_blocks(found, 0);
    if (found.empty() || size == bytes) break;
  }
  return found;
}

Addresses remember_graph(CUgraphExec executable, CUgraph graph) {
  Addresses found;
  add_graph(found, graph);
  // A graph may have thousands of small blocks, and be replayed without end.
  live_memory::keep_those_in_blocks(found, kSmallestOperandBytes);
  for (auto& address : found) address.argument = kUnknown;
  auto is_lower = [](auto one, auto other) { return one.value < other.value; };
  auto is_same = [](auto one, auto other) { return one.value == other.value; };
  std::sort(found.begin(), found.end(), is_lower);
  found.erase(std::unique(found.begin(), found.end(), is_same), found.end());
  std::lock_guard lock(known.mutex);
  return known.graphs[executable] = found;
}

void forget_graph(CUgraphExec executable) {
  std::lock_guard lock(known.mutex);
  known.graphs.erase(executable);
}

void reset() {
  std::lock_guard lock(known.mutex);
  known.graphs.clear();
}

}  // namespace cudaviz::operands
