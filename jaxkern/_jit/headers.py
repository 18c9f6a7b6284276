"""What becomes of each `#include` that is not of the user's own files.

A header is replaced by one of ours, left out, or included if the compiler has it. So one that only
the host needs, or that is missing, does no harm to code that does not use it.
"""

import re
from collections.abc import Mapping

_OF_C = (
    r"c(assert|float|limits|math|stddef|stdint|stdio|stdlib|string)"
    r"|(assert|float|limits|math|stddef|stdint|stdio|stdlib|string)\.h"
    r"|cuda\.h|cuda_runtime(_api)?\.h|device_(launch_parameters|functions)\.h"
    r"|vector_(types|functions)\.h"
)
_OF_C_IN_LIBCUDACXX = r"cuda/std/(c(assert|float|limits|math|stddef|stdint|stdlib|string))"
_OF_ALGORITHMS = r"algorithm|functional|numeric"
_OF_RUNTIME = r"cuda\.h|cuda_runtime(_api)?\.h|(device|vector|driver)_\w+\.h|cuda_profiler_api\.h"
_OF_TYPES = r"(cuda/std/)?(bit|limits|type_traits|utility)"
_OF_COMPLEX = r"cuComplex\.h|cufft(Xt)?\.h"
_OF_TORCH = r"(torch|ATen|c10|THC)/.*"
_PORTABLE = "array|complex|concepts|initializer_list|numbers|optional|span|tuple|variant"
_OF_HOST_LIBRARIES = (
    r"(cublas|cudnn|cufft|cusparse|cusolver|nccl|npp|nvrtc|nvml|nvtx|nvTools|cuda[A-Z]|cuda_\w+_interop).*"
    r"|curand\.h|cuda_profiler_api\.h|thrust/\w+_(vector|ptr)\.h|cub/device/.*"
)
_OF_CUDA = (
    r"(cub|thrust|nvtx3|crt)/.*|cuda/[^.]*|cuda_(fp\d|pipeline|awbarrier|occupancy|\w+_interop)\w*\.h"
    r"|(cublas|cudnn|cufft|curand|cusparse|cusolver)(_v2|_api|_kernel|Lt|Dn|Sp)?\.h"
    r"|(mma|nccl|npp|nvrtc|nvml|nvToolsExt|builtin_types|math_functions|sm_\d+_\w+)\.h"
)
_OF_SYSTEM = (
    r"(sys|GL|pybind11|jaxkern)/.*"
    r"|(ctype|errno|fcntl|getopt|inttypes|malloc|memory|omp|pthread|Python|signal|stdarg|stdbool"
    r"|strings|time|unistd|windows)\.h"
)
# These take seconds to compile, so they are left out unless the code has such a word.
_WORDS_OF = {
    r"cub/.*": r"\bcub\b",
    r"thrust/.*": r"\bthrust\b",
    r"curand.*": r"\bcurand",
    r"(cublas|cudnn|cufft|cusparse|cusolver).*": r"(?i)\b(cublas|cudnn|cufft|cusparse|cusolver)",
    r"cuda/(?!std/).*": r"\bcuda\s*(::|;)",
    r"(GL|pybind11)/.*|cuda_gl_interop\.h|Python\.h": r"(?!)",
}
_EMULATED = {
    r"cuda_(fp16|bf16)\.h": "jaxkern/emulator/half.h",
    r"cooperative_groups(\.h|/.*)": "jaxkern/emulator/cooperative_groups.h",
    _OF_COMPLEX: "jaxkern/complex.h",
    r"math_constants\.h": "jaxkern/emulator/math_constants.h",
    _OF_TORCH: "jaxkern/torch.h",
}
# Code often gets these through another header, which may have been left out.
_IMPLIED = {
    "cuda_fp16.h": r"\b(__half2?|half2|__float2half\w*|__half2float)\b",
    "cuda_bf16.h": r"\b(__nv_bfloat162?|__float2bfloat16\w*|__bfloat162float)\b",
    "algorithm": r"\bstd::(plus|less|greater|multiplies|fill|copy|sort|accumulate|\w+_bound)",
    "type_traits": r"\bstd::(numeric_limits|is_\w+|conditional|enable_if|remove_|decay|swap|move)",
}


def implied_by(code: str) -> list[str]:
    return [header for header, words in _IMPLIED.items() if re.search(words, code)]


def is_of_torch(header: str) -> bool:
    return bool(re.fullmatch(_OF_TORCH, header))


def may_be_missing(header: str) -> bool:
    """Those of the standard library are not worth naming in an error."""
    return "." in header and not re.fullmatch(_OF_C, header)


def may_be_the_users(header: str) -> bool:
    """Whether it is of no library that is known here, and so may configure the user's code."""
    known = [_OF_RUNTIME, _OF_TORCH, _OF_CUDA, _OF_SYSTEM, *_EMULATED]
    return may_be_missing(header) and not any(re.fullmatch(pattern, header) for pattern in known)


def for_nvrtc(header: str, code: str) -> list[str]:
    """The headers to include for `header`, in a program with this code."""
    if header == "cub/cub.cuh":  # It has host code. Each collective has a header of its own.
        collectives = sorted(set(re.findall(r"\b(Block|Warp)([A-Z][a-z]\w+)", code)))
        names = [(a.lower(), re.sub("(?=[A-Z])", "_", b).lower()) for a, b in collectives]
        return [f"cub/{level}/{level}{name}.cuh" for level, name in names]
    if re.fullmatch(_PORTABLE, header):
        return ["jaxkern/type_headers.h", f"cuda/std/{header}"] if "std" in code else []
    if re.fullmatch(_OF_C_IN_LIBCUDACXX, header):
        return ["jaxkern/constants.h", *[header] * ("cuda" in code)]
    ours = {_OF_TORCH: "jaxkern/torch.h", _OF_COMPLEX: "jaxkern/complex.h"}
    if stand_in := _stand_in(header, ours) or _for_a_kernel(header):
        return [stand_in]
    is_for_host = re.fullmatch(_OF_HOST_LIBRARIES, header)
    return [header] if _is_used(header, code) and not is_for_host else []


def for_the_emulator(header: str, code: str) -> list[str]:
    if stand_in := _stand_in(header, _EMULATED) or _for_a_kernel(header):
        return [stand_in]
    plain = header.removeprefix("cuda/std/")
    if re.fullmatch(_OF_C_IN_LIBCUDACXX, header) or re.fullmatch(
        f"cuda/std/({_OF_ALGORITHMS})", header
    ):
        return ["jaxkern/type_headers.h", *for_the_emulator(plain, code)]
    if re.fullmatch(_PORTABLE, plain) and "std" in code:
        return ["jaxkern/type_headers.h", plain]
    return [header] * header.startswith("jaxkern/")


def for_nvcc(header: str, code: str) -> list[str]:
    return ["jaxkern/torch.h"] if is_of_torch(header) else [header] * _is_used(header, code)


def for_the_host(header: str, code: str) -> list[str]:
    """For a host function whose launches are emulated."""
    ours = _EMULATED | {
        _OF_RUNTIME: "jaxkern/emulator/runtime.h",
        _OF_TYPES: "jaxkern/type_headers.h",
    }
    if stand_in := _stand_in(header, ours):
        return [stand_in]
    is_of_cuda = re.fullmatch(rf"{_OF_HOST_LIBRARIES}|(cu[abdr]|thrust|mma\.h).*", header)
    return [header] if _is_used(header, code) and not is_of_cuda else []


def for_a_wrapper(header: str) -> list[str]:
    """For an extension's host code, whose prelude stands in for PyTorch's and CUDA's headers."""
    theirs = [_OF_RUNTIME, _OF_CUDA, _OF_HOST_LIBRARIES, r"pybind11/.*|Python\.h", *_EMULATED]
    return [] if any(re.fullmatch(pattern, header) for pattern in theirs) else [header]


def _for_a_kernel(header: str) -> str | None:
    """NVRTC has no standard library, so the prelude stands in for it on both platforms."""
    ours = {_OF_C: "constants", _OF_TYPES: "type_headers", _OF_ALGORITHMS: "algorithms"}
    return (name := _stand_in(header, ours)) and f"jaxkern/{name}.h"


def _stand_in(header: str, table: Mapping[str, str]) -> str | None:
    return next((ours for pattern, ours in table.items() if re.fullmatch(pattern, header)), None)


def _is_used(header: str, code: str) -> bool:
    words = _stand_in(header, _WORDS_OF)
    return not words or bool(re.search(words, code))
