# The plug-in for llama.cpp. It links against no ggml, and needs its headers only for a checkout.
file(GLOB plugin_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/ggml/*.cpp)
add_library(ggml-tilewright MODULE ${plugin_sources})
tilewright_configure(ggml-tilewright)
target_compile_options(ggml-tilewright PRIVATE -O1)
target_link_libraries(ggml-tilewright PRIVATE tilewright ${CMAKE_DL_LIBS})
# ggml's CPU device keeps pointers into the library, so it must never be unloaded.
target_link_options(ggml-tilewright PRIVATE LINKER:-z,nodelete,-z,defs,--exclude-libs,ALL)

if(TILEWRIGHT_PYTHON)
  set_target_properties(ggml-tilewright PROPERTIES LIBRARY_OUTPUT_DIRECTORY python)
  install(TARGETS ggml-tilewright LIBRARY DESTINATION tilewright)
endif()

if(TILEWRIGHT_LLAMA_CPP)
  set(ggml ${TILEWRIGHT_LLAMA_CPP}/ggml)
  if(NOT EXISTS ${ggml}/src/ggml-backend-impl.h)
    message(FATAL_ERROR "Expected a checkout of llama.cpp, got ${TILEWRIGHT_LLAMA_CPP}")
  endif()
  # The version and the commit, as that ggml will report them once it is built.
  file(STRINGS ${ggml}/CMakeLists.txt numbers REGEX "^set\\(GGML_VERSION_(MAJOR|MINOR|PATCH) ")
  string(REGEX MATCHALL "[0-9]+" numbers "${numbers}")
  list(JOIN numbers . version)
  execute_process(COMMAND git rev-parse --short HEAD WORKING_DIRECTORY ${ggml}
    OUTPUT_VARIABLE commit OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(commit STREQUAL "")
    set(commit unknown)
  endif()
  target_include_directories(ggml-tilewright SYSTEM PRIVATE ${ggml}/include ${ggml}/src)
  target_compile_definitions(ggml-tilewright PRIVATE
    TW_GGML_HEADERS TW_GGML_VERSION="${version}" TW_GGML_COMMIT="${commit}")
endif()
