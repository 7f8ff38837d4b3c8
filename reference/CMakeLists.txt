moejit_module(reference SOURCES layer.cpp matrix.cpp router.cpp weights.cpp USES moejit_codegen Threads::Threads)
# Checking a real layer takes billions of multiplications, so even a debug build is optimised.
target_compile_options(moejit_reference PRIVATE -O3)
