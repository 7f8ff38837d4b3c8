include("${CMAKE_CURRENT_LIST_DIR}/moejit-targets.cmake")
