cmake_minimum_required(VERSION 3.26)
project(jaxkern LANGUAGES CXX)

set(JAXKERN_CUDA AUTO CACHE STRING "Compile the CUDA kernels: ON, OFF or AUTO")
set(JAXKERN_CUDA_ARCHITECTURES AUTO CACHE STRING "For example 80;90. AUTO: the GPUs present, or all")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_FLAGS_RELEASE "-O1 -DNDEBUG") # For host code. Kernels are always optimised.
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             OPTIONAL_COMPONENTS Development.SABIModule)

function(ask_python variable)
  execute_process(COMMAND "${Python_EXECUTABLE}" ${ARGN} OUTPUT_VARIABLE answer
                  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${answer}" PARENT_SCOPE)
endfunction()

ask_python(nanobind_ROOT -m nanobind --cmake_dir)
ask_python(jaxlib_dir -c "print(__import__('jaxlib').__path__[0])")
ask_python(jaxlib_version -c "print(__import__('jaxlib.version').version.__version__)")
find_package(nanobind CONFIG REQUIRED)

file(GLOB_RECURSE cpu_sources CONFIGURE_DEPENDS ffi/*.cc)
nanobind_add_module(_ffi STABLE_ABI NOMINSIZE ${cpu_sources})
target_include_directories(_ffi PRIVATE ffi jaxkern/_jit/include)
target_link_libraries(_ffi PRIVATE ${CMAKE_DL_LIBS})
target_include_directories(_ffi SYSTEM PRIVATE "${jaxlib_dir}/include")
# The two math flags let loops with selects and square roots vectorise; no result changes.
target_compile_options(_ffi PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-Wno-psabi;-fopenmp-simd;-fno-math-errno;-fno-trapping-math>")

# Only the CPU kernels and the emulator gain from -O3. The rest reads arguments and launches kernels.
set(launchers ${cpu_sources})
list(FILTER launchers EXCLUDE REGEX "/(cpu|scheduler|fiber)\\.cc$")
set_source_files_properties(${launchers} PROPERTIES COMPILE_OPTIONS -O1)
target_precompile_headers(_ffi PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${PROJECT_SOURCE_DIR}/ffi/xla/handler.h>")

option(JAXKERN_SANITIZE "Check the CPU handlers with AddressSanitizer and UBSan" OFF)
if(JAXKERN_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(_ffi PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-O1;${sanitizers}>")
  target_link_options(_ffi PRIVATE ${sanitizers})
endif()

set(toolchain "${PROJECT_SOURCE_DIR}/tools/cuda_toolchain.py")
string(TOUPPER "${JAXKERN_CUDA}" cuda_mode)
set(nvcc "")
set(architectures "")
set(no_cuda_reason "")
set(cuda_version 0)
if(cuda_mode)
  if(NOT cuda_mode STREQUAL "AUTO")
    set(cuda_mode ON)
  endif()
  set(ENV{JAXKERN_CUDA} "${cuda_mode}")
  set(ENV{JAXKERN_CUDA_ARCHITECTURES} "${JAXKERN_CUDA_ARCHITECTURES}")
  ask_python(nvcc "${toolchain}" compiler)
  if(NOT nvcc)
    ask_python(no_cuda_reason "${toolchain}" reason)
    if(cuda_mode STREQUAL "ON")
      message(FATAL_ERROR "JAXKERN_CUDA is ON, but ${no_cuda_reason}")
    endif()
  endif()
endif()

if(nvcc)
  set(architectures "${JAXKERN_CUDA_ARCHITECTURES}")
  if(architectures STREQUAL "AUTO")
    ask_python(architectures "${toolchain}" architectures)
  endif()
  if(NOT architectures)
    set(architectures 80-real 90) # Newer cards compile the PTX of the last.
  endif()
  set(CMAKE_CUDA_ARCHITECTURES ${architectures})
  set(CMAKE_CUDA_COMPILER "${nvcc}")
  if(nvcc MATCHES "^(.*/nvidia/cu13)/bin/nvcc$")
    # The wheels have lib/ where nvcc expects lib64/, and no unversioned libcudart.
    set(CUDA_CUDART "${CMAKE_MATCH_1}/lib/libcudart.so.13" CACHE FILEPATH "" FORCE)
    string(APPEND CMAKE_CUDA_FLAGS " -L${CMAKE_MATCH_1}/lib")
    target_link_directories(_ffi PRIVATE "${CMAKE_MATCH_1}/lib")
  endif()
  enable_language(CUDA)
  string(REGEX MATCH "^([0-9]+)\\.([0-9]+)" release "${CMAKE_CUDA_COMPILER_VERSION}")
  math(EXPR cuda_version "1000 * ${CMAKE_MATCH_1} + 10 * ${CMAKE_MATCH_2}")

  file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS ffi/*.cu)
  target_sources(_ffi PRIVATE ${cuda_sources})
  target_compile_options(_ffi PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>")
  # A static runtime opens the driver only when first used, so the module imports without one.
  set_target_properties(_ffi PROPERTIES CUDA_ARCHITECTURES "${architectures}"
                                        CUDA_RUNTIME_LIBRARY Static)
  message(STATUS "jaxkern: building CUDA kernels for ${architectures} with ${nvcc}, "
                 "which takes minutes")
elseif(no_cuda_reason)
  message(STATUS "jaxkern: building the CPU handlers only, because ${no_cuda_reason}")
else()
  message(STATUS "jaxkern: building the CPU handlers only")
endif()

# The tensor-core kernels are compiled at run time, from the headers that their handlers were built
# with. Their digest lets a handler refuse the kernels of another build.
file(GLOB_RECURSE headers CONFIGURE_DEPENDS ffi/*.h ffi/*.cuh)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${headers})
set(headers_digest "")
foreach(header IN LISTS headers)
  file(SHA256 "${header}" digest)
  string(SHA256 headers_digest "${headers_digest}${digest}")
endforeach()
install(DIRECTORY ffi/common ffi/cuda ffi/ops DESTINATION jaxkern/headers
        FILES_MATCHING PATTERN *.h PATTERN *.cuh)

string(REPLACE ";" " " architectures "${architectures}")
file(CONFIGURE OUTPUT generated/build_info.h CONTENT [[
#define JAXKERN_JAXLIB "@jaxlib_version@"
#define JAXKERN_ARCHITECTURES "@architectures@"
#define JAXKERN_HEADERS_DIGEST "@headers_digest@"
#define JAXKERN_CUDA_VERSION @cuda_version@
#define JAXKERN_NO_CUDA_REASON R"reason(@no_cuda_reason@)reason"
]] @ONLY)
target_include_directories(_ffi PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/generated")

install(TARGETS _ffi LIBRARY DESTINATION jaxkern)
