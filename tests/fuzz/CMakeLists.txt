add_executable(tilewright_fuzz EXCLUDE_FROM_ALL trial.cpp ops_fuzz.cpp attention_fuzz.cpp matmul_fuzz.cpp
  rows_fuzz.cpp)
tilewright_configure(tilewright_fuzz)
target_link_libraries(tilewright_fuzz PRIVATE tilewright_conformance)
if(NOT (TILEWRIGHT_SANITIZE AND CMAKE_CXX_COMPILER_ID STREQUAL "Clang"))
  return()
endif()

# Coverage comes from validation and planning, which are the library's own sources, not the kernels.
target_compile_options(tilewright PRIVATE -fsanitize=fuzzer-no-link)
target_link_options(tilewright_fuzz PRIVATE -fsanitize=fuzzer)
set_target_properties(tilewright_fuzz PROPERTIES EXCLUDE_FROM_ALL OFF)
file(GLOB found CONFIGURE_DEPENDS found/*)
add_test(NAME Fuzz.InputsThatOnceFailed COMMAND tilewright_fuzz -timeout=60 ${found})
add_test(NAME Fuzz.ShortRun COMMAND tilewright_fuzz -seed=1 -runs=10000 -print_funcs=0 -len_control=0 -max_len=400 -timeout=60)
