find_package(GTest REQUIRED)
include(GoogleTest)

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *_test.cpp)
list(FILTER test_sources EXCLUDE REGEX "/tests/(cuda|gpu|vulkan)/")
add_executable(tilewright_tests ${test_sources})
tilewright_configure(tilewright_tests)
target_include_directories(tilewright_tests PRIVATE .)
target_compile_options(tilewright_tests PRIVATE -O0)
target_link_libraries(tilewright_tests PRIVATE tilewright_conformance GTest::gtest_main)
gtest_discover_tests(tilewright_tests DISCOVERY_MODE PRE_TEST)

if(NOT TILEWRIGHT_SANITIZE)
  add_test(NAME Install.ExampleBuildsAgainstThePackage
    COMMAND ${CMAKE_COMMAND} -DBUILD=${PROJECT_BINARY_DIR} -DSOURCE=${PROJECT_SOURCE_DIR}
            -DCOMPILER=${CMAKE_CXX_COMPILER} -P ${CMAKE_CURRENT_SOURCE_DIR}/install_test.cmake)
endif()

add_subdirectory(cuda)
if(TILEWRIGHT_HAS_VULKAN)
  add_subdirectory(vulkan)
endif()
