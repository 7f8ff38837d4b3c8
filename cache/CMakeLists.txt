find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

moejit_module(cache SOURCES entry.cpp file.cpp key.cpp size.cpp store.cpp USES ${MOEJIT_FMT} Threads::Threads)
target_include_directories(moejit_cache SYSTEM PRIVATE "${XXHASH_INCLUDE_DIR}")

# Only the command reads and writes bundles.
find_package(ZLIB REQUIRED)
# The static library gives just its tar and gzip parts. The shared one would bring a dozen others into an image.
find_library(LibArchive_LIBRARY NAMES libarchive.a archive)
find_package(LibArchive REQUIRED)
moejit_module(bundle SOURCES bundle.cpp USES moejit_cache LibArchive::LibArchive ZLIB::ZLIB)
target_link_options(moejit_bundle INTERFACE LINKER:--gc-sections)
