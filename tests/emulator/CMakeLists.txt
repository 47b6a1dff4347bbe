# Builds the shipped .cu files with the host compiler. Nothing here is installed.
if(NOT SCRIMP_WITH_CUDA OR NOT CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  message(WARNING "The emulator needs the CUDA toolkit's headers and x86-64, so it is not built.")
  return()
endif()

list(TRANSFORM SCRIMP_CUDA_KERNELS PREPEND "${PROJECT_SOURCE_DIR}/" OUTPUT_VARIABLE kernels)
set_source_files_properties(${kernels} planted.cu PROPERTIES LANGUAGE CXX COMPILE_OPTIONS
  "-O1;-Wno-unknown-pragmas;-fsanitize=alignment;-fno-sanitize-recover=alignment")

add_library(emulator INTERFACE)
target_sources(emulator INTERFACE device.cpp fiber.cpp grid.cpp memory.cpp streams.cpp)
target_include_directories(emulator INTERFACE include ..)
target_include_directories(emulator SYSTEM INTERFACE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(emulator INTERFACE scrimp_options)

add_library(scrimp_emulated MODULE cuda_scope.cpp ${kernels})
target_link_libraries(scrimp_emulated PRIVATE emulator scrimp_ops)
# A CUDA torch has loaded the real runtime, whose functions have the same names as ours.
target_link_options(scrimp_emulated PRIVATE LINKER:-Bsymbolic LINKER:--no-undefined)

# Overruns are ASan's to find, so this program always has it.
add_executable(planted planted.cu)
target_link_libraries(planted PRIVATE emulator)
target_compile_options(planted PRIVATE -fsanitize=address -O1)
target_link_options(planted PRIVATE -fsanitize=address)
