# The CUDA sources again, as host code on the emulator. Linked first, they replace the library's.
find_package(Boost REQUIRED CONFIG COMPONENTS context)
set(system_source ${PROJECT_SOURCE_DIR}/src/ops/system.cpp)
add_library(tilewright_emulated OBJECT ${cuda_sources} ${system_source}
  emulator/scheduler.cpp emulator/streams.cpp emulator/tensor_cores.cpp)
set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX)
set_property(SOURCE ${system_source}
  PROPERTY COMPILE_DEFINITIONS TW_WITH_CUDA TW_VERSION="${PROJECT_VERSION}")
tilewright_configure(tilewright_emulated)
target_include_directories(tilewright_emulated BEFORE PRIVATE emulator)
target_compile_options(tilewright_emulated PRIVATE -O1)
set_source_files_properties(emulator/scheduler.cpp emulator/tensor_cores.cpp
  PROPERTIES COMPILE_OPTIONS -O3)
target_link_libraries(tilewright_emulated PUBLIC Boost::context)

add_executable(tilewright_cuda_tests cuda_test.cpp emulator_test.cpp ../gpu/gpu_test.cpp)
target_link_libraries(tilewright_cuda_tests PRIVATE tilewright_emulated)
tilewright_configure_test(tilewright_cuda_tests)
target_include_directories(tilewright_cuda_tests BEFORE PRIVATE emulator)
target_compile_definitions(tilewright_cuda_tests PRIVATE TW_DEVICE_NAME="cuda")
gtest_discover_tests(tilewright_cuda_tests TEST_PREFIX EmulatedCuda. DISCOVERY_MODE PRE_TEST)

if(NOT TILEWRIGHT_PYTHON)
  return()
endif()
# This build's extension is never installed. The Python tests load it to get an emulated device.
target_link_libraries(_native PRIVATE tilewright_emulated)

if(TILEWRIGHT_HAS_CUDA)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import sysconfig; print(sysconfig.get_path('purelib'))"
    OUTPUT_VARIABLE packages OUTPUT_STRIP_TRAILING_WHITESPACE)
  find_path(CUTE_INCLUDE_DIR cute/layout.hpp HINTS ${packages}/cutlass_library/source/include REQUIRED)
  add_library(tilewright_cute OBJECT cute_layouts.cpp)
  tilewright_configure(tilewright_cute)
  target_compile_options(tilewright_cute PRIVATE -O0)
  target_include_directories(tilewright_cute SYSTEM PRIVATE ${CUTE_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS})
  target_sources(tilewright_cuda_tests PRIVATE layouts_test.cpp $<TARGET_OBJECTS:tilewright_cute>)
endif()
