cmake_minimum_required(VERSION 3.20...4.0)
project(cudaviz LANGUAGES CXX)

set(CUDAVIZ_SANITIZER "" CACHE STRING "Build the recorder with -fsanitize=THIS, for tests")
option(CUDAVIZ_VIEWER "Build the TypeScript viewer and the JupyterLab extension" ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
# The hooks replace function pointers in live types, and read frames, as only the GIL makes safe.
if(Python_SOABI MATCHES "^cpython-[0-9]+t")
  message(FATAL_ERROR "cudaviz does not support free-threaded Python. Use a build with the GIL.")
endif()
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import pybind11; print(pybind11.get_include())"
  OUTPUT_VARIABLE pybind11_headers OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
# NVIDIA's wheels hold the headers, so no CUDA toolkit is needed.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
    "from importlib.metadata import distribution as d; print(d('nvidia-cuda-cupti').locate_file('nvidia/cu13/include'))"
  OUTPUT_VARIABLE cuda_headers OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS cudaviz/capture/native/*.cpp)
Python_add_library(_native MODULE WITH_SOABI ${sources})
set_target_properties(_native PROPERTIES CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden)
# As one unit, pybind11 and CUDA's headers are compiled once.
set_target_properties(_native PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(_native SYSTEM PRIVATE "${pybind11_headers}" "${cuda_headers}")
target_include_directories(_native PRIVATE cudaviz/capture/native)
target_compile_options(_native PRIVATE -Wall -Wextra -fno-strict-aliasing -fno-plt)
# Without it, a prefetch for writing only reads.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  target_compile_options(_native PRIVATE -mprfchw)
endif()
# pybind11 puts __FILE__ in messages. pip's temporary folder there would make each build differ.
target_compile_options(_native PRIVATE "-fmacro-prefix-map=${pybind11_headers}=.")
# The compiler and the package manager need both, so they are there even without their headers.
find_library(zstd NAMES zstd libzstd.so.1 REQUIRED)
find_library(zlib NAMES z libz.so.1 REQUIRED)
target_link_libraries(_native PRIVATE ${CMAKE_DL_LIBS} ${zstd} ${zlib} pthread)
if(CUDAVIZ_SANITIZER)
  target_compile_options(_native PRIVATE -fsanitize=${CUDAVIZ_SANITIZER} -g1)
  target_link_options(_native PRIVATE -fsanitize=${CUDAVIZ_SANITIZER})
endif()
install(TARGETS _native LIBRARY DESTINATION cudaviz/capture)

if(CUDAVIZ_VIEWER)
  add_custom_target(viewer ALL
    COMMAND "${Python_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/labextension/build.py" VERBATIM)
  install(DIRECTORY cudaviz/views/static DESTINATION cudaviz/views)
  install(DIRECTORY labextension/dist/
    DESTINATION "${SKBUILD_DATA_DIR}/share/jupyter/labextensions/cudaviz")
  install(FILES labextension/lab/server-config.json RENAME cudaviz.json
    DESTINATION "${SKBUILD_DATA_DIR}/etc/jupyter/jupyter_server_config.d")
endif()
