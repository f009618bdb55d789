#include "cuda/libraries.h"

#include <dlfcn.h>

#include <stdexcept>

namespace cudaviz {
namespace {

void* open_library(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) throw std::runtime_error(dlerror());
  return library;
}

template <class Function>
void find(void* library, const char* name, Function& function, bool is_needed = true) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  if (is_needed && !function)
    throw std::runtime_error(std::string("it is too old to have ") + name);
}

}  // namespace

Driver driver;
Cupti cupti;

#define CUDAVIZ_FIND(name) find(library, #name, found.name);
#define CUDAVIZ_FIND_IF_THERE(name) find(library, #name, found.name, false);

void load_driver() {
  if (driver.loaded) return;
  void* library = open_library("libcuda.so.1");
  Driver found;
  CUDAVIZ_DRIVER_FUNCTIONS(CUDAVIZ_FIND)
  CUDAVIZ_NEWER_DRIVER_FUNCTIONS(CUDAVIZ_FIND_IF_THERE)
  found.loaded = true;
  driver = found;
}

void load_cupti(const std::string& path) {
  if (cupti.loaded) return;
  void* library = open_library(path);
  Cupti found;
  CUDAVIZ_CUPTI_FUNCTIONS(CUDAVIZ_FIND)
  found.loaded = true;
  cupti = found;
}

}  // namespace cudaviz
