moejit_module(ops SOURCES calls.cpp sources.cpp USES moejit_runtime)
# templates/ops/jobs.hpp names its includes as NVRTC knows them.
target_include_directories(moejit_ops PUBLIC "${PROJECT_SOURCE_DIR}/templates")
