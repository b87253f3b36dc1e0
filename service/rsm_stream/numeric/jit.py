"""Kernel decorators, intrinsics and a compilation cache that tolerates a read-only file system.

Kernels allocate nothing, so they are built without numba's runtime, which would count references to every array of a
bundle at each call. They hold no NaN or infinity either, which makes `fastmath` safe.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import caching, cgutils, event, types
from numba.extending import intrinsic
from xxhash import xxh32

_OPTIONS: dict[str, Any] = {"fastmath": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_CACHE_LINE_BYTES = 64
_VECTOR_WIDTH = 8
_KERNEL_PACKAGES = ("numeric", "graph", "models")
_njit: Any = numba.njit  # its annotations lack some of these options


class _ReadOnlyLocator(caching.InTreeCacheLocator):
    """Locates the cache directory beside the source, which may hold kernels compiled at image build time."""

    def ensure_cache_path(self) -> None:
        """Skip the write check, with which numba's locators reject a read-only directory."""


class _CacheImplementation(caching.CompileResultCacheImpl):
    _locator_classes = [*caching.CacheImpl._locator_classes, _ReadOnlyLocator]  # noqa: RUF012


class KernelCache(caching.FunctionCache):
    _impl_class = _CacheImplementation

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):  # the kernel still runs; the next process compiles it again
            super().save_overload(sig, data)  # type: ignore[no-untyped-call]


def _hash_kernel_sources(package: Path) -> str:
    """Hash every file that may define a kernel, or a constant that numba compiles into one."""
    digest = xxh32()
    for path in sorted(package.rglob("*.py")):
        source = path.read_bytes()
        if path.relative_to(package).parts[0] in _KERNEL_PACKAGES or b"numeric.jit" in source:
            digest.update(source)
    return digest.hexdigest()


_KERNELS_DIGEST = _hash_kernel_sources(Path(__file__).parents[1])


class _CompilationLogger(event.Listener):
    """Logs the first compilation, to explain the slow start. Loading a cached kernel raises no event."""

    has_logged = False

    def on_start(self, compilation: Any) -> None:
        if not self.has_logged and compilation.data["dispatcher"].py_func.__module__.startswith("rsm_stream."):
            self.has_logged = True
            logging.getLogger(__name__).info("compiling kernels: this happens once, and takes 10 to 20 s")

    def on_end(self, compilation: Any) -> None:
        """Do nothing: the listener interface requires this method."""


event.register("numba:compile", _CompilationLogger())


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` for calls from Python. It is cached on disk and releases the GIL."""
    # numba names its cache files after the function, and would miss an edit to a callee in another file.
    function.__qualname__ += f"_{_KERNELS_DIGEST}"
    dispatcher = _njit(nogil=True, **_OPTIONS)(function)
    # Equivalent to `cache=True`, which fails on a read-only file system.
    dispatcher._cache = KernelCache(function)  # type: ignore[no-untyped-call]
    return cast(Function, dispatcher)


def inline_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` for calls from other kernels only."""
    return cast(Function, _njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function))


def view_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a `function` that returns an array view. Without the runtime, that requires numba-level inlining."""
    return cast(Function, _njit(inline="always", **_OPTIONS)(function))


def _multiply_into(left: Any, right: Any, product: Any) -> None:
    np.dot(left, right, product)


# multiply_matrices(left, right, product) is for kernels. BLAS calls need numba's runtime, but allocate nothing.
multiply_matrices: Callable[[Any, Any, Any], None] = _njit(_nrt=True)(_multiply_into)


def _build_prefetch(_typing_context: Any, array_type: Any, _row_type: Any) -> Any:
    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        array = context.make_array(array_type)(context, builder, arguments[0])
        row_bytes = builder.extract_value(array.strides, 0)
        start = builder.gep(builder.bitcast(array.data, cgutils.voidptr_t), [builder.mul(arguments[1], row_bytes)])
        int32 = ir.IntType(32)
        hint_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, int32, int32, int32])
        hint = cgutils.get_or_insert_function(builder.module, hint_type, "llvm.prefetch.p0")
        hint_flags = [int32(0), int32(3), int32(1)]  # read access, highest locality, data cache
        if array_type.ndim == 1:
            builder.call(hint, [start, *hint_flags])
        else:
            step = row_bytes.type(_CACHE_LINE_BYTES)
            with cgutils.for_range_slice(builder, row_bytes.type(0), row_bytes, step) as (offset, _):
                builder.call(hint, [builder.gep(start, [offset]), *hint_flags])
        return context.get_dummy_value()

    return types.void(array_type, types.intp), generate_code


# prefetch(array, row) starts loading a row that is needed soon. A row out of range is harmless.
prefetch: Callable[[Any, Any], None] = cast(Any, intrinsic(_build_prefetch))


@inline_kernel
def prefetch_slice(values: Any) -> None:
    """Prefetch every cache line of the one-dimensional array `values`."""
    step = _CACHE_LINE_BYTES // values.itemsize
    for position in range(0, len(values) + step - 1, step):
        prefetch(values, min(position, len(values) - 1))


def _build_add_scaled(_typing_context: Any, target_type: Any, weight_type: Any, source_type: Any) -> Any:
    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        target = context.make_array(target_type)(context, builder, arguments[0])
        source = context.make_array(source_type)(context, builder, arguments[2])
        weight, length = context.cast(builder, arguments[1], weight_type, target_type.dtype), target.nitems
        vectorised_length = builder.and_(length, length.type(-_VECTOR_WIDTH))
        for start, stop, width in ((length.type(0), vectorised_length, _VECTOR_WIDTH), (vectorised_length, length, 1)):
            weights = ir.Constant(ir.VectorType(weight.type, width), None)
            for position in range(width):
                weights = builder.insert_element(weights, weight, ir.IntType(32)(position))
            with cgutils.for_range_slice(builder, start, stop, length.type(width)) as (offset, _):
                target_pointer, source_pointer = (
                    builder.bitcast(builder.gep(data, [offset]), ir.VectorType(data.type.pointee, width).as_pointer())
                    for data in (target.data, source.data)
                )
                addend = builder.load(source_pointer, align=4)
                addend = addend if addend.type == weights.type else builder.fpext(addend, weights.type)
                total = builder.fadd(builder.load(target_pointer, align=4), builder.fmul(weights, addend))
                builder.store(total, target_pointer, align=4)
        return context.get_dummy_value()

    contiguous = target_type.is_c_contig and source_type.is_c_contig
    return (types.void(target_type, weight_type, source_type), generate_code) if contiguous else None


# add_scaled(target, weight, source) is `target += weight * source` for two rows. LLVM vectorises a loop only from 16 or
# 32 values up, and most rows have one value per class.
add_scaled: Callable[[Any, Any, Any], None] = cast(Any, intrinsic(_build_add_scaled))
