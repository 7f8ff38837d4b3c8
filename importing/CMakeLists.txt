moejit_module(importing SOURCES format.cpp importer.cpp jobs.cpp tensors.cpp USES moejit_runtime)
# templates/import/job.hpp names its includes as NVRTC knows them.
target_include_directories(moejit_importing PUBLIC "${PROJECT_SOURCE_DIR}/templates")
