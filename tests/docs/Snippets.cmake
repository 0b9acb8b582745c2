# write_snippets(OUTPUT HEAD BEFORE AFTER PAGE...): writes HEAD, then each C++ block of the Markdown
# pages between BEFORE and AFTER.
function(write_snippets output code before after)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${ARGN})
  foreach(page IN LISTS ARGN)
    file(READ "${page}" rest)
    while(rest MATCHES "```cpp\n([^`]*)```(.*)")
      string(APPEND code "${before}\n${CMAKE_MATCH_1}${after}\n")
      set(rest "${CMAKE_MATCH_2}")
    endwhile()
  endforeach()
  file(CONFIGURE OUTPUT "${output}" CONTENT "@code@" @ONLY)
endfunction()
