# add_source_group(TARGET NAME FOLDER...): the folders' files are compiled as one, since LibTorch's
# headers take longer to compile than our code.
function(add_source_group target name)
  list(TRANSFORM ARGN APPEND "/*.cpp" OUTPUT_VARIABLE patterns)
  file(GLOB files CONFIGURE_DEPENDS ${patterns})
  target_sources(${target} PRIVATE ${files})
  set_source_files_properties(${files} PROPERTIES UNITY_GROUP ${name})
endfunction()
