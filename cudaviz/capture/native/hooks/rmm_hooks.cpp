#include "hooks/rmm_hooks.h"

#include <new>

#include "core/live_memory.h"
#include "core/process.h"
#include "core/requests.h"
#include "cuda/handles.h"
#include "hooks/imports.h"

namespace cudaviz::rmm_hooks {
namespace {

const Pool kRmm = live_memory::pool_id("rmm");
constexpr char kLibrary[] = "librmm.so";

// The start of rmm::device_buffer. Its other fields move from release to release.
struct Buffer {
  intptr_t data;
};

Imports& imports = *new Imports;
void (*plain_allocate)(Buffer*, size_t);
void (*plain_deallocate)(Buffer*);

MemoryRecord request_of(size_t bytes) {
  MemoryRecord record;
  record.pool = kRmm;
  record.bytes = record.requested_bytes = static_cast<int64_t>(bytes);
  record.device = handles::current_context().device;
  return record;
}

void allocate(Buffer* buffer, size_t bytes) {
  if (!recording || !bytes) return plain_allocate(buffer, bytes);
  requests::State& thread = requests::of_this_thread();
  int64_t blocks_before = thread.blocks;
  try {
    requests::Scoped<std::optional<Pool>> serving(thread.serving, kRmm);
    plain_allocate(buffer, bytes);
  } catch (const std::bad_alloc&) {
    requests::note_refusal(request_of(bytes), handles::refusal_on_current_device());
    throw;
  }
  // A resource of the user's may draw on another library.
  if (thread.blocks != blocks_before) return;
  MemoryRecord block = request_of(bytes);
  block.addr = buffer->data;
  requests::note_block(block);
}

void deallocate(Buffer* buffer) {
  if (recording && buffer->data) live_memory::remove(buffer->data, Level::block);
  plain_deallocate(buffer);
}

}  // namespace

// The start of each symbol has the release in it.
bool install() {
  if (imports.redirect(kLibrary, "13device_buffer16deallocate_asyncEv", deallocate,
                       plain_deallocate) &&
      imports.redirect(kLibrary, "13device_buffer14allocate_asyncEm", allocate, plain_allocate)) {
    return true;
  }
  restore();
  return false;
}

void restore() { imports.restore(); }

}  // namespace cudaviz::rmm_hooks
