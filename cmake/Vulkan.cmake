# Builds the Vulkan back end into `tilewright` if glslc and the Vulkan headers are found, on the
# path or under $VULKAN_SDK. The loader is opened at run time.
set(TILEWRIGHT_VULKAN AUTO CACHE STRING "Build the Vulkan back end: ON, OFF, or AUTO if it can be")
if(NOT TILEWRIGHT_VULKAN)
  leave_out(Vulkan "it is turned off")
  return()
endif()
find_program(GLSLC glslc HINTS $ENV{VULKAN_SDK}/bin NO_CMAKE_SYSTEM_PATH)
find_path(VULKAN_INCLUDE_DIR vulkan/vulkan_raii.hpp HINTS $ENV{VULKAN_SDK}/include)
if(NOT GLSLC)
  leave_out(Vulkan "glslc is neither on the path nor under VULKAN_SDK")
  return()
elseif(NOT VULKAN_INCLUDE_DIR)
  leave_out(Vulkan "the header vulkan/vulkan_raii.hpp was not found")
  return()
endif()

set(shader_root ${PROJECT_SOURCE_DIR}/src/vulkan)
set(spirv_folder ${PROJECT_BINARY_DIR}/spirv)
file(MAKE_DIRECTORY ${spirv_folder})
set(compile_shader ${GLSLC} --target-env=vulkan1.2 -Werror -mfmt=num -I ${shader_root})

# The trials take seconds, so they are not repeated once these tools have passed.
if(NOT TILEWRIGHT_VULKAN_PASSED STREQUAL "${GLSLC} ${VULKAN_INCLUDE_DIR}")
  # Between them, these use every extension that is not optional.
  foreach(source elementwise/program.comp attention/decode.comp)
    probe(fault glslc-probe ${compile_shader} -DWIDE_WORDS -DFLOAT64 ${shader_root}/${source}
      -o ${spirv_folder}/probe.txt)
    if(fault)
      leave_out(Vulkan "${GLSLC} cannot compile the shaders: ${fault}")
      return()
    endif()
  endforeach()
  separate_arguments(flags NATIVE_COMMAND "${CMAKE_CXX_COMPILER_ARG1} ${CMAKE_CXX_FLAGS}")
  if(NOT VULKAN_INCLUDE_DIR IN_LIST CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES)
    list(APPEND flags -isystem ${VULKAN_INCLUDE_DIR})
  endif()
  probe(fault vulkan-probe ${CMAKE_CXX_COMPILER} ${flags} -std=c++20 -fsyntax-only
    -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src ${shader_root}/device.cpp)
  if(fault)
    leave_out(Vulkan "the headers in ${VULKAN_INCLUDE_DIR} are too old or broken: ${fault}")
    return()
  endif()
  set(TILEWRIGHT_VULKAN_PASSED "${GLSLC} ${VULKAN_INCLUDE_DIR}" CACHE INTERNAL "")
endif()
set(TILEWRIGHT_HAS_VULKAN ON)

file(GLOB_RECURSE shader_headers CONFIGURE_DEPENDS ${shader_root}/*.glsl)
file(GLOB vulkan_sources CONFIGURE_DEPENDS ${shader_root}/*.cpp)
add_library(tilewright_vulkan OBJECT ${vulkan_sources})
set(shader_table "")

# A source is built more than once only where its types differ, which no constant can specialise.
macro(add_shader name source)
  add_custom_command(OUTPUT ${spirv_folder}/${name}.inc
    COMMAND ${compile_shader} ${ARGN} ${shader_root}/${source} -o ${spirv_folder}/${name}.inc
    DEPENDS ${shader_root}/${source} ${shader_headers}
    COMMENT "Compiling the shader ${name}")
  target_sources(tilewright_vulkan PRIVATE ${spirv_folder}/${name}.inc)
  string(APPEND shader_table "{\"${name}\", {\n#include \"${name}.inc\"\n}},\n")
endmacro()

add_shader(contiguous copy/contiguous.comp)
add_shader(transpose copy/transpose.comp)
add_shader(blocks copy/blocks.comp)
add_shader(program elementwise/program.comp)
add_shader(program_wide elementwise/program.comp -DWIDE_WORDS)
add_shader(program_f64 elementwise/program.comp -DWIDE_WORDS -DFLOAT64)
add_shader(gather indexing/gather.comp)
add_shader(scatter indexing/scatter.comp)
add_shader(scatter_f64 indexing/scatter.comp -DFLOAT64)
add_shader(loss indexing/loss.comp)
add_shader(loss_f64 indexing/loss.comp -DFLOAT64)
add_shader(decode attention/decode.comp)
add_shader(prefill attention/prefill.comp)
add_shader(finish attention/finish.comp)
add_shader(append attention/append.comp)

probe(lacks_matrices matrices-probe ${compile_shader} -DCOOPERATIVE
  ${shader_root}/attention/prefill.comp -o ${spirv_folder}/probe.txt)
if(lacks_matrices)
  message(STATUS "This glslc has no cooperative matrices, so that attention kernel is left out")
else()
  add_shader(prefill_matrices attention/prefill.comp -DCOOPERATIVE)
endif()
file(CONFIGURE OUTPUT ${spirv_folder}/shader_table.inc CONTENT "${shader_table}")

tilewright_configure(tilewright_vulkan)
target_include_directories(tilewright_vulkan SYSTEM PRIVATE ${VULKAN_INCLUDE_DIR} ${spirv_folder})
target_compile_options(tilewright_vulkan PRIVATE -O1)
target_sources(tilewright PRIVATE $<TARGET_OBJECTS:tilewright_vulkan>)
target_link_libraries(tilewright PRIVATE ${CMAKE_DL_LIBS})
set_property(SOURCE src/ops/system.cpp APPEND PROPERTY COMPILE_DEFINITIONS TW_WITH_VULKAN)
