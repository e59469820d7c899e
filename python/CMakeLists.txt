find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS bindings/*.cpp)
nanobind_add_module(_native NB_STATIC NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS ${binding_sources})
tilewright_configure(_native)
target_compile_options(_native PRIVATE -O2)
if(TARGET nanobind-static)
  set_target_properties(nanobind-static PROPERTIES UNITY_BUILD ${TILEWRIGHT_UNITY} UNITY_BUILD_BATCH_SIZE 0)
endif()
target_link_libraries(_native PRIVATE tilewright_conformance Python::NumPy ${CMAKE_DL_LIBS})
install(TARGETS _native LIBRARY DESTINATION tilewright)
