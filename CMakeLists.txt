cmake_minimum_required(VERSION 3.26)
project(jaxkern LANGUAGES CXX)

set(JAXKERN_CUDA AUTO CACHE STRING "Compile the CUDA kernels: ON, OFF or AUTO")
set(JAXKERN_CUDA_ARCHITECTURES AUTO CACHE STRING "For example 80;90. AUTO: the GPUs present, or all")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 20)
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
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-fopenmp-simd;-fno-math-errno;-fno-trapping-math>")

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
if(cuda_mode)
  ask_python(nvcc "${toolchain}" compiler)
  if(NOT nvcc AND NOT cuda_mode STREQUAL "AUTO")
    message(FATAL_ERROR "JAXKERN_CUDA is ${JAXKERN_CUDA}, but there is no nvcc. Put it on PATH, set "
                        "CUDACXX, or let pip fetch it by leaving out --no-build-isolation.")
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
  # Code for sm_90a has wgmma. Its PTX is for no later card, so those get that of sm_90.
  set(targets ${architectures})
  list(TRANSFORM targets REPLACE "^90-real$" "90a-real")
  list(TRANSFORM targets REPLACE "^90$" "90a-real;90-virtual")
  set(CMAKE_CUDA_ARCHITECTURES ${targets})
  set(CMAKE_CUDA_COMPILER "${nvcc}")
  if(nvcc MATCHES "^(.*/nvidia/cu13)/bin/nvcc$")
    # The wheels have lib/ where nvcc expects lib64/, and no unversioned libcudart.
    set(CUDA_CUDART "${CMAKE_MATCH_1}/lib/libcudart.so.13" CACHE FILEPATH "" FORCE)
    string(APPEND CMAKE_CUDA_FLAGS " -L${CMAKE_MATCH_1}/lib")
    target_link_directories(_ffi PRIVATE "${CMAKE_MATCH_1}/lib")
  endif()
  enable_language(CUDA)

  file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS ffi/*.cu)
  target_sources(_ffi PRIVATE ${cuda_sources})
  target_compile_options(_ffi PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>")
  # A static runtime opens the driver only when first used, so the module imports without one.
  set_target_properties(_ffi PROPERTIES CUDA_ARCHITECTURES "${targets}"
                                        CUDA_RUNTIME_LIBRARY Static)
  message(STATUS "jaxkern: CUDA kernels for ${architectures}, by ${nvcc}")
else()
  message(STATUS "jaxkern: CPU handlers only")
endif()

string(REPLACE ";" " " architectures "${architectures}")
set_source_files_properties(ffi/module.cc PROPERTIES COMPILE_DEFINITIONS
  "JAXKERN_JAXLIB=\"${jaxlib_version}\";JAXKERN_ARCHITECTURES=\"${architectures}\"")

install(TARGETS _ffi LIBRARY DESTINATION jaxkern)
