"""Numba decorators for the CPU kernels and the functions that they call."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import cast

import numba
import numpy as np
from numba.core.dispatcher import Dispatcher

_JIT_OPTIONS = dict(error_model='numpy', nogil=True)
# Numba invalidates a cached kernel only when the file that defines it changes, not when a function
# that it calls does. So the name of each cache file includes a hash of this file and all of ops/.
_SOURCE_PATHS = sorted([Path(__file__), *(Path(__file__).parents[1] / 'ops').rglob('*.py')])
_SOURCE_FINGERPRINT = hashlib.sha256(b''.join(map(Path.read_bytes, _SOURCE_PATHS))).hexdigest()[:12]

# Decorators for functions that only kernels call. Omitting the wrappers shortens compilation.
_INTERNAL_JIT_OPTIONS = dict(_JIT_OPTIONS, no_cpython_wrapper=True, no_cfunc_wrapper=True)
jit_internal = numba.njit(**_INTERNAL_JIT_OPTIONS)
jit_inline = numba.njit(forceinline=True, **_INTERNAL_JIT_OPTIONS)
# Also lets LLVM reorder floating-point sums, which it must do to vectorize them.
jit_inline_reassoc = numba.njit(forceinline=True, fastmath={'reassoc'}, **_INTERNAL_JIT_OPTIONS)

# With an unsigned index, Numba omits the wraparound check for negative indices.
to_unsigned = cast(Callable[[int], int], np.uint64)


def compile_kernel(function: Callable[..., object], variant: int | str = '') -> Dispatcher:
    """Make a Numba kernel that compiles at its first call and is cached on disk.

    Args:
        function: The Python function. Its ``__qualname__`` is modified.
        variant: A suffix for the cache file name, to separate closures of the same function.

    Returns:
        The kernel, which releases the GIL. It is not cached if no cache directory is writable.
    """
    # Numba names the cache file after __qualname__.
    function.__qualname__ += f'{variant}_{_SOURCE_FINGERPRINT}'
    try:
        return numba.njit(function, cache=True, **_JIT_OPTIONS)
    except RuntimeError:  # neither the package's nor the user's cache directory is writable
        return numba.njit(function, **_JIT_OPTIONS)
