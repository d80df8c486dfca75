"""Sixteen float32 at once, for kernels.

Left to itself, LLVM ends each short row with a scalar loop. Here a row is whole vectors, added up in one fixed order.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from workers.workloads.instructions import FLOATS, INT, Code, emitted, intrinsic


class _Lanes(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Lanes")


_lanes = _Lanes()
register_model(_Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def _address(code: Code, array: Any, index: Any) -> Any:
    return code.bitcast(code.gep(array.data, [index]), FLOATS.as_pointer())


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """`index` counts through a C-contiguous array as if it were flat."""
    return _lanes(array, types.intp), emitted(lambda code, *place: code.get(_address(code, *place)))


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    def write(code: Code, array: Any, index: Any, vector: Any) -> None:
        code.put(vector, _address(code, array, index))

    return types.void(array, types.intp, _lanes), emitted(write)


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    return types.void(array, types.intp), emitted(lambda code, *place: code.prefetch(_address(code, *place)))


@intrinsic
def spread(_: Any, number: Any) -> Any:
    return _lanes(types.float32), emitted(Code.splat)


@intrinsic
def times(_: Any, a: Any, b: Any) -> Any:
    return _lanes(_lanes, _lanes), emitted(lambda code, a, b: code.fmul(a, b))


@intrinsic
def times_plus(_: Any, a: Any, b: Any, c: Any) -> Any:
    return _lanes(_lanes, _lanes, _lanes), emitted(Code.multiply_add)


@intrinsic
def total(_: Any, vector: Any) -> Any:
    def write(code: Code, sums: Any) -> Any:
        while half := sums.type.count // 2:
            picks = (ir.VectorType(INT, half)(list(range(first, first + half))) for first in (0, half))
            sums = code.fadd(*(code.shuffle_vector(sums, sums, pick) for pick in picks))
        return code.extract_element(sums, INT(0))

    return types.float32(_lanes), emitted(write)
