# Only the two headers are needed: both libraries are opened at run time.
foreach(header cuda nvrtc)
  find_path(MOEJIT_${header}_INCLUDE_DIR ${header}.h
            HINTS ${CUDAToolkit_ROOT} ENV CUDA_HOME ENV CONDA_PREFIX
            PATHS /usr/local/cuda /opt/cuda
            PATH_SUFFIXES include targets/${CMAKE_SYSTEM_PROCESSOR}-linux/include)
  if(NOT MOEJIT_${header}_INCLUDE_DIR)
    message(FATAL_ERROR "${header}.h was not found. Install the CUDA toolkit, 12.4 or newer, from "
                        "https://developer.nvidia.com/cuda-downloads, or set CUDA_HOME to where it is.")
  endif()
endforeach()

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
moejit_module(runtime SOURCES ${sources} USES moejit_codegen moejit_cache Threads::Threads ${CMAKE_DL_LIBS})
target_include_directories(moejit_runtime SYSTEM PUBLIC "${MOEJIT_cuda_INCLUDE_DIR}" "${MOEJIT_nvrtc_INCLUDE_DIR}")
