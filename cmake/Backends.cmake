# What the GPU back ends share. Each has an option that is ON, OFF or AUTO, and tries its toolchain
# before it adds anything to the build.

# Says why a back end is not built. That is an error if its option demands it.
function(leave_out backend reason)
  string(TOUPPER TILEWRIGHT_${backend} option)
  string(TOUPPER "${${option}}" choice)
  if(choice AND NOT choice STREQUAL "AUTO")
    message(FATAL_ERROR "${option} is ${choice}, but ${reason}")
  endif()
  message(STATUS "The ${backend} back end is left out: ${reason}")
endfunction()

# Runs a command, with its output in <name>.log. Sets `fault` to the gist of that if the command
# fails, and else to nothing.
function(probe fault name)
  execute_process(COMMAND ${ARGN} RESULT_VARIABLE status OUTPUT_VARIABLE output ERROR_VARIABLE output)
  set(log ${PROJECT_BINARY_DIR}/${name}.log)
  file(WRITE ${log} "${output}")
  set(${fault} "" PARENT_SCOPE)
  if(status EQUAL 0)
    return()
  endif()
  if(output MATCHES "[^\n]*(error|fatal) *:[^\n]*")
    set(gist "${CMAKE_MATCH_0}")
  elseif(output MATCHES "CMake Error[^\n]*\n(( [^\n]*\n|\n)+)")
    string(SUBSTRING "${CMAKE_MATCH_1}" 0 300 gist)
  else()
    set(gist "status ${status}")
  endif()
  string(REGEX REPLACE "[ \n]+" " " gist "${gist}")
  string(STRIP "${gist}" gist)
  set(${fault} "${gist} (see ${log})" PARENT_SCOPE)
endfunction()
