# Names every missing library at once, with the command that installs it: pip shows its user little else.
set(headers fmt/format.h nlohmann/json.hpp CLI/CLI.hpp xxhash.h libfccp/csv.h archive.h zlib.h)
set(packages libfmt-dev nlohmann-json3-dev libcli11-dev libxxhash-dev libfccp-dev libarchive-dev zlib1g-dev)
foreach(header package IN ZIP_LISTS headers packages)
  find_path(MOEJIT_${package}_DIR ${header})
  if(NOT MOEJIT_${package}_DIR)
    string(APPEND missing_headers " ${header}")
    string(APPEND missing_packages " ${package}")
  endif()
endforeach()
if(missing_packages)
  message(FATAL_ERROR "Building moejit needs these headers, which were not found:${missing_headers}\n"
                      "On Debian or Ubuntu, run\n  sudo apt-get install${missing_packages}\n"
                      "Elsewhere install the same libraries, and add their prefix to CMAKE_PREFIX_PATH.")
endif()

find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(Threads REQUIRED)

# A wheel is built against the PyTorch of pip's build environment, which brings CUDA's headers with it.
if(SKBUILD)
  if(NOT MOEJIT_TORCH_DIR)
    execute_process(COMMAND "${Python_EXECUTABLE}" -c "import importlib.util as u; print(u.find_spec('torch').origin)"
                    OUTPUT_VARIABLE torch_init COMMAND_ERROR_IS_FATAL ANY)
    cmake_path(GET torch_init PARENT_PATH MOEJIT_TORCH_DIR)
  endif()
  file(GLOB cuda_includes "${MOEJIT_TORCH_DIR}/../nvidia/*/include")
  list(APPEND CMAKE_INCLUDE_PATH ${cuda_includes})
endif()
