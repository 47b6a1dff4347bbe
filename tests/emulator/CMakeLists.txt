# Builds the shipped .cu files with the host compiler. Nothing here is installed.
if(NOT SCRIMP_WITH_CUDA OR NOT CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  message(WARNING "The emulator needs the CUDA toolkit's headers and x86-64, so it is not built.")
  return()
endif()

list(TRANSFORM SCRIMP_CUDA_KERNELS PREPEND "${PROJECT_SOURCE_DIR}/" OUTPUT_VARIABLE kernels)
list(TRANSFORM SCRIMP_SWAP_ENGINE PREPEND "${PROJECT_SOURCE_DIR}/" OUTPUT_VARIABLE swap_engine)
set(swap_runtime ${PROJECT_SOURCE_DIR}/csrc/swap/gpu.cu
                 ${PROJECT_SOURCE_DIR}/csrc/core/cuda_launch.cu)
set_source_files_properties(${kernels} ${swap_runtime} planted.cu PROPERTIES LANGUAGE CXX
  COMPILE_OPTIONS "-O1;-Wno-unknown-pragmas;-fsanitize=alignment;-fno-sanitize-recover=alignment")

add_library(emulator INTERFACE)
target_sources(emulator INTERFACE device.cpp fiber.cpp grid.cpp memory.cpp streams.cpp)
target_include_directories(emulator INTERFACE include ..)
target_include_directories(emulator SYSTEM INTERFACE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(emulator INTERFACE scrimp_options ${CMAKE_DL_LIBS})

add_library(scrimp_emulated MODULE cuda_scope.cpp ${kernels})
target_link_libraries(scrimp_emulated PRIVATE emulator scrimp_ops)
# A CUDA torch has loaded the real runtime, whose functions have the same names as ours.
target_link_options(scrimp_emulated PRIVATE LINKER:-Bsymbolic LINKER:--no-undefined)

pybind11_add_module(emulated_swap NO_EXTRAS swap_module.cpp ${swap_runtime})
target_link_libraries(emulated_swap PRIVATE emulator scrimp_swap)
target_link_options(emulated_swap PRIVATE LINKER:-Bsymbolic)

# The engine's threads and streams under TSan, which cannot share a program with ASan.
if(NOT SCRIMP_SANITIZE)
  add_executable(swap_stress swap_stress.cpp ${swap_engine} ${swap_runtime})
  target_link_libraries(swap_stress PRIVATE emulator Threads::Threads)
  target_compile_options(swap_stress PRIVATE -fsanitize=thread -O1 -g1)
  target_link_options(swap_stress PRIVATE -fsanitize=thread,alignment)
endif()

# Overruns are ASan's to find, so this program always has it.
add_executable(planted planted.cu)
target_link_libraries(planted PRIVATE emulator)
target_compile_options(planted PRIVATE -fsanitize=address -O1)
target_link_options(planted PRIVATE -fsanitize=address)
