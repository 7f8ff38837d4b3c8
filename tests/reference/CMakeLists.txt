moejit_test(reference_test unit SOURCES reference_test.cpp formats_test.cpp USES moejit_reference)

# For check_transformers.py, which is run by hand.
add_library(reference_bridge MODULE EXCLUDE_FROM_ALL bridge.cpp)
target_link_libraries(reference_bridge PRIVATE moejit_reference moejit_models)
