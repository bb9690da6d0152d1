"""What numba compiles for."""

from contextlib import suppress
from typing import Any

import numba
from llvmlite import binding

_config: Any = numba.config  # type: ignore[attr-defined]


def _features() -> str:
    if _config.CPU_FEATURES is not None:
        return _config.CPU_FEATURES
    # LLVM cannot list them on some ARM machines.
    with suppress(RuntimeError):
        return binding.get_host_cpu_features().flatten()
    return ""


_FEATURES = _features()
TARGET = binding.get_process_triple(), _config.CPU_NAME or binding.get_host_cpu_name(), _FEATURES
HAS_AVX512, HAS_AVX2 = "+avx512bw" in _FEATURES, "+avx2" in _FEATURES
VECTOR_BYTES = 64 if HAS_AVX512 else 32 if HAS_AVX2 else 16
