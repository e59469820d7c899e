add_executable(tilewright_vulkan_tests vulkan_test.cpp ../gpu/gpu_test.cpp)
tilewright_configure_test(tilewright_vulkan_tests)
target_compile_definitions(tilewright_vulkan_tests PRIVATE TW_DEVICE_NAME="vulkan")

# add_vulkan_test(name filter VARIABLE=value...). Any word from the validation layer fails it.
function(add_vulkan_test name filter)
  add_test(NAME Vulkan.${name} COMMAND tilewright_vulkan_tests --gtest_filter=${filter} --gtest_brief=1)
  set_tests_properties(Vulkan.${name} PROPERTIES COST 100 FAIL_REGULAR_EXPRESSION "Validation (Error|Warning)|VUID-"
    ENVIRONMENT "TILEWRIGHT_QUICK_TESTS=1;XDG_CACHE_HOME=${CMAKE_CURRENT_BINARY_DIR}/cache;${ARGN}")
endfunction()

set(sdk $ENV{VULKAN_SDK})
set(lavapipe share/vulkan/icd.d/lvp_icd.${CMAKE_SYSTEM_PROCESSOR}.json)
if(sdk AND EXISTS ${sdk}/${lavapipe})
  set(validated VK_ICD_FILENAMES=${sdk}/${lavapipe} LD_LIBRARY_PATH=${sdk}/lib
    VK_LAYER_PATH=${sdk}/share/vulkan/explicit_layer.d VK_INSTANCE_LAYERS=VK_LAYER_KHRONOS_validation
    VK_KHRONOS_VALIDATION_VALIDATE_SYNC=true)
  # Only a size of 8 has cooperative matrices.
  set(suite "*GpuConformance*:Validated.*")
  add_vulkan_test(Subgroups4 ${suite}:Brief.*:Duplicates.* ${validated} LP_NATIVE_VECTOR_WIDTH=128
    TILEWRIGHT_VULKAN_STAGING=1 TILEWRIGHT_VULKAN_WORK=0.01)
  add_vulkan_test(Subgroups8 "-AnyDriver.*:Brief.*:Least.*" ${validated} LP_NATIVE_VECTOR_WIDTH=256)
  add_vulkan_test(Subgroups16 ${suite}:AnyDriver.Division* ${validated} LP_NATIVE_VECTOR_WIDTH=512)

  # The least that a device may offer, from a driver that the loader shows only on request.
  file(READ ${sdk}/${lavapipe} manifest)
  string(JSON manifest SET "${manifest}" file_format_version [["1.0.1"]])
  string(JSON manifest SET "${manifest}" ICD is_portability_driver true)
  string(JSON manifest SET "${manifest}" ICD library_path "\"${sdk}/lib/libvulkan_lvp.so\"")
  set(portable ${CMAKE_CURRENT_BINARY_DIR}/portability_icd.json)
  file(CONFIGURE OUTPUT ${portable} CONTENT "${manifest}")
  list(TRANSFORM validated REPLACE "^VK_ICD_FILENAMES=.*" VK_ICD_FILENAMES=${portable})
  add_vulkan_test(Least "${suite}:Least.*-*/indexing" ${validated}
    TILEWRIGHT_VULKAN_MASK=float64,matrices,float_atomics,exact_division,timestamps,limits)
  add_vulkan_test(NoFloatModes "*/elementwise" ${validated} TILEWRIGHT_VULKAN_MASK=float64,float_modes)
else()
  message(STATUS "With no lavapipe under VULKAN_SDK, the Vulkan tests use the system's driver, "
    "and leave out the conformance suite, the validation layer and cooperative matrices")
endif()
add_vulkan_test(SystemDriver "AnyDriver.*:Gpu.*-Gpu.SumsManyDuplicates")
