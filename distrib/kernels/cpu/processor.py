"""What numba compiles for."""

import numba
from llvmlite import binding

_FEATURES = numba.config.CPU_FEATURES  # type: ignore[attr-defined]
_FEATURES = binding.get_host_cpu_features().flatten() if _FEATURES is None else _FEATURES
HAS_AVX512, HAS_AVX2 = "+avx512bw" in _FEATURES, "+avx2" in _FEATURES
VECTOR_BYTES = 64 if HAS_AVX512 else 32 if HAS_AVX2 else 16
