# Installs the library, then builds and runs the C++ example as an outside project would.
set(folder ${BUILD}/install-test)
file(REMOVE_RECURSE ${folder})
function(run)
  execute_process(COMMAND ${ARGN} COMMAND_ERROR_IS_FATAL ANY)
endfunction()
run(${CMAKE_COMMAND} --install ${BUILD} --prefix ${folder}/prefix)
run(${CMAKE_COMMAND} -S ${SOURCE}/examples/cpp -B ${folder}/example
    -DCMAKE_PREFIX_PATH=${folder}/prefix -DCMAKE_CXX_COMPILER=${COMPILER})
run(${CMAKE_COMMAND} --build ${folder}/example)
execute_process(COMMAND ${folder}/example/running_mean OUTPUT_VARIABLE output)
if(NOT output MATCHES "^10 15 20 25 ")
  message(FATAL_ERROR "The example printed: ${output}")
endif()
