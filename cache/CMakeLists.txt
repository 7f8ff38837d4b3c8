find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

moejit_module(cache SOURCES key.cpp store.cpp USES fmt::fmt-header-only)
target_include_directories(moejit_cache SYSTEM PRIVATE "${XXHASH_INCLUDE_DIR}")
