#include "hooks/imports.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <optional>

#include "core/files.h"

namespace cudaviz {
namespace {

std::optional<dl_phdr_info> loaded_library(const char* file_name) {
  struct Search {
    std::string end;
    std::optional<dl_phdr_info> found;
  } search{std::string("/") + file_name, {}};
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t, void* data) {
        auto& search = *static_cast<Search*>(data);
        if (ends_with(library->dlpi_name, search.end)) search.found = *library;
        return static_cast<int>(search.found.has_value());
      },
      &search);
  return search.found;
}

const ElfW(Phdr) * header_of(const dl_phdr_info& library, uint32_t type) {
  auto *first = library.dlpi_phdr, *end = first + library.dlpi_phnum;
  auto* found = std::find_if(first, end, [&](auto& header) { return header.p_type == type; });
  return found == end ? nullptr : found;
}

// glibc has made the addresses among these absolute.
uintptr_t dynamic_value(const dl_phdr_info& library, int64_t tag) {
  auto* header = header_of(library, PT_DYNAMIC);
  auto* entry =
      header ? reinterpret_cast<ElfW(Dyn)*>(library.dlpi_addr + header->p_vaddr) : nullptr;
  for (; entry && entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag == tag) return entry->d_un.d_val;
  }
  return 0;
}

uintptr_t page_of(uintptr_t address) { return address & ~(getpagesize() - uintptr_t{1}); }

bool is_read_only(const dl_phdr_info& library, uintptr_t address) {
  auto* header = header_of(library, PT_GNU_RELRO);
  if (!header) return false;
  uintptr_t start = library.dlpi_addr + header->p_vaddr;
  return page_of(start) <= address && address < page_of(start + header->p_memsz);
}

}  // namespace

void* Imports::find(const char* library, const char* symbol) {
  auto loaded = loaded_library(library);
  // The handle stays open, so that the function stays loaded.
  void* handle = loaded ? dlopen(loaded->dlpi_name, RTLD_LAZY | RTLD_NOLOAD) : nullptr;
  return handle ? dlsym(handle, symbol) : nullptr;
}

bool Imports::redirect(const char* library, std::string_view symbol, void* hook, void*& plain) {
  auto loaded = loaded_library(library);
  if (!loaded) return false;
  auto* symbols = reinterpret_cast<ElfW(Sym)*>(dynamic_value(*loaded, DT_SYMTAB));
  auto* names = reinterpret_cast<const char*>(dynamic_value(*loaded, DT_STRTAB));
  auto* first = reinterpret_cast<ElfW(Rela)*>(dynamic_value(*loaded, DT_JMPREL));
  auto* end = first + dynamic_value(*loaded, DT_PLTRELSZ) / sizeof *first;
  for (auto* import = first; import < end; ++import) {
    const char* name = names + symbols[ELF64_R_SYM(import->r_info)].st_name;
    if (!ends_with(name, symbol)) continue;
    uintptr_t address = loaded->dlpi_addr + import->r_offset;
    auto** slot = reinterpret_cast<void**>(address);
    // An entry that was never called leads to the linker, which would overwrite ours.
    Dl_info leads_to;
    bool is_bound = *slot != hook && dladdr(*slot, &leads_to) && leads_to.dli_saddr == *slot;
    Entry entry{slot, hook, is_bound ? *slot : find(library, name), is_read_only(*loaded, address)};
    if (!entry.plain) return false;
    plain = entry.plain;
    if (!write(entry, hook)) return false;
    entries_.push_back(entry);
    return true;
  }
  return false;
}

void Imports::restore() {
  for (const Entry& entry : entries_) {
    if (*entry.slot == entry.hook) write(entry, entry.plain);
  }
  entries_.clear();
}

bool Imports::write(const Entry& entry, void* function) {
  auto* page = reinterpret_cast<void*>(page_of(reinterpret_cast<uintptr_t>(entry.slot)));
  if (entry.is_read_only && mprotect(page, getpagesize(), PROT_READ | PROT_WRITE)) return false;
  __atomic_store_n(entry.slot, function, __ATOMIC_RELEASE);
  if (entry.is_read_only) mprotect(page, getpagesize(), PROT_READ);
  return true;
}

}  // namespace cudaviz
