# Decides whether to build the CUDA kernels. Sets SCRIMP_WITH_CUDA, SCRIMP_CUDA_VERSION and
# SCRIMP_CUDA_SUMMARY.
if(NOT SCRIMP_CUDA MATCHES "^(ON|OFF|AUTO)$")
  message(FATAL_ERROR "SCRIMP_CUDA is '${SCRIMP_CUDA}', but must be ON, OFF or AUTO")
endif()

set(SCRIMP_WITH_CUDA OFF)
if(SCRIMP_CUDA STREQUAL "OFF")
  return()
endif()

if(DEFINED ENV{CUDACXX})
  set(CMAKE_CUDA_COMPILER "$ENV{CUDACXX}" CACHE FILEPATH "nvcc")
endif()
find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATH_SUFFIXES bin
             NO_CMAKE_SYSTEM_PATH)
if(NOT CMAKE_CUDA_COMPILER)
  if(SCRIMP_CUDA STREQUAL "ON")
    message(FATAL_ERROR "This build needs CUDA, but nvcc was not found. "
                        "Put it on the PATH, or set CUDA_HOME.")
  endif()
  message(WARNING "nvcc was not found, so scrimp is built for the CPU only.")
  return()
endif()

string(REPLACE "," ";" architectures "${SCRIMP_CUDA_ARCHITECTURES}")
list(GET architectures -1 newest)
list(TRANSFORM architectures APPEND "-real" OUTPUT_VARIABLE CMAKE_CUDA_ARCHITECTURES)
list(APPEND CMAKE_CUDA_ARCHITECTURES "${newest}-virtual")
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)

set(SCRIMP_WITH_CUDA ON)
set(SCRIMP_CUDA_VERSION "${CMAKE_CUDA_COMPILER_VERSION}")
list(TRANSFORM architectures PREPEND "sm_")
list(JOIN architectures " " SCRIMP_CUDA_SUMMARY)
string(APPEND SCRIMP_CUDA_SUMMARY " compute_${newest}")
