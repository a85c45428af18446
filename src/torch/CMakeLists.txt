# Only the stable ABI of PyTorch 2.10 is used, so what is built against one PyTorch, with CUDA or
# without, loads in any other from 2.10 on.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util; print(importlib.util.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_dir OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed ERROR_QUIET)
if(failed OR NOT EXISTS "${torch_dir}/include/torch/csrc/stable/c/shim.h")
  message(FATAL_ERROR "${Python_EXECUTABLE} needs PyTorch 2.10 or later to build the operators.")
endif()

add_library(samebits_torch MODULE
  activations.cpp affine_norms.cpp attention.cpp collectives.cpp errors.cpp experts.cpp gradients.cpp
  groups.cpp linear_attention.cpp matmul.cpp quantized.cpp rowwise.cpp sample.cpp tensors.cpp
  training.cpp)
target_compile_definitions(samebits_torch PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
# Searched last, because PyTorch carries an fmt of its own.
target_compile_options(samebits_torch PRIVATE "-idirafter${torch_dir}/include")
target_link_libraries(samebits_torch
  PRIVATE samebits samebits_format "${torch_dir}/lib/libtorch_cpu.so" ${CMAKE_DL_LIBS})
set_target_properties(samebits_torch PROPERTIES INSTALL_RPATH "$ORIGIN")
install(TARGETS samebits_torch LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})

# The package as a wheel would lay it out, so that PYTHONPATH=<build>/python needs no install.
set(package "${PROJECT_BINARY_DIR}/python/samebits")
set(source "${PROJECT_SOURCE_DIR}/python/samebits")
file(GLOB modules CONFIGURE_DEPENDS "${source}/__init__.py" "${source}/_[a-z]*" "${source}/[a-z]*")
file(REMOVE_RECURSE "${package}")
file(MAKE_DIRECTORY "${package}")
foreach(target IN LISTS modules ITEMS "${CMAKE_LIBRARY_OUTPUT_DIRECTORY}")
  get_filename_component(name "${target}" NAME)
  file(CREATE_LINK "${target}" "${package}/${name}" SYMBOLIC)
endforeach()
