# The target scrimp_torch: libtorch's stable ABI, so one binary serves every supported torch.
# find_package(Torch) is avoided, since with a CUDA torch it demands a complete toolkit.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_dir OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT EXISTS "${torch_dir}/include/torch/csrc/stable/device.h")
  message(FATAL_ERROR "scrimp builds against torch 2.11 or newer, which ${Python_EXECUTABLE} "
                      "does not have. Install it first: pip install 'torch>=2.11'")
endif()

add_library(scrimp_torch INTERFACE)
target_include_directories(scrimp_torch SYSTEM INTERFACE "${torch_dir}/include")
target_compile_definitions(scrimp_torch INTERFACE TORCH_TARGET_VERSION=0x020a000000000000)
# torch is imported before scrimp, so the installed library needs no RPATH.
target_link_libraries(scrimp_torch INTERFACE "${torch_dir}/lib/libtorch_cpu.so")
