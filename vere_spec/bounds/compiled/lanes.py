"""A numba type for LANES float64 numbers in one SIMD value, and pointer arithmetic. Strict IEEE: no fast-math."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from vere_spec.bounds.compiled.state import LANES, Floats

Lanes = Any
"""In annotations: a value of the `LanesType` below."""

BARE: dict[str, Any] = {"error_model": "numpy", "_nrt": False}
"""numba's options for code that needs none of its runtime."""

_VECTOR = ir.VectorType(ir.DoubleType(), LANES)
_INDEX = ir.IntType(32)


class LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__("Lanes")


@register_model(LanesType)
class LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _VECTOR)


_LANES, _FLOATS, _INT = LanesType(), types.CPointer(types.float64), types.int64


def _primitive(signature: Any, emit: Callable[..., Any]) -> Any:
    """A function for compiled code whose body is the LLVM that `emit(builder, *arguments)` writes."""
    result = signature, lambda context, builder, _, arguments: emit(builder, *arguments)
    by_arity = {
        1: lambda context, a: result,
        2: lambda context, a, b: result,
        3: lambda context, a, b, c: result,
        4: lambda context, a, b, c, d: result,
    }
    return intrinsic(by_arity[len(signature.args)])


def _address(builder: Any, array: Any, index: Any) -> Any:
    return builder.gep(builder.bitcast(array, _VECTOR.as_pointer()), [index])


def _splat(builder: Any, number: Any) -> Any:
    first = builder.insert_element(_VECTOR(ir.Undefined), number, _INDEX(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INDEX, LANES)(None))


def _llvm(name: str) -> Callable[..., Any]:
    def emit(builder: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(_VECTOR, [_VECTOR] * len(arguments))
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{LANES}f64"), arguments)

    return emit


def _if_less(builder: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", left, right), then, otherwise)


load = _primitive(_LANES(_FLOATS, _INT), lambda b, array, i: b.load(_address(b, array, i), align=8))
store = _primitive(types.none(_FLOATS, _INT, _LANES), lambda b, array, i, x: _store(b, array, i, x))
splat = _primitive(_LANES(types.float64), _splat)
lane = _primitive(types.float64(_LANES, _INT), lambda b, x, i: b.extract_element(x, i))
absolute = _primitive(_LANES(_LANES), _llvm("fabs"))
square_root = _primitive(_LANES(_LANES), _llvm("sqrt"))
multiply_add = _primitive(_LANES(_LANES, _LANES, _LANES), _llvm("fmuladd"))
if_less = _primitive(_LANES(_LANES, _LANES, _LANES, _LANES), _if_less)
# Where either argument is NaN, these give the second.
least = _primitive(_LANES(_LANES, _LANES), lambda b, x, y: _if_less(b, x, y, x, y))
most = _primitive(_LANES(_LANES, _LANES), lambda b, x, y: _if_less(b, y, x, x, y))


def _store(builder: Any, array: Any, index: Any, value: Any) -> Any:
    builder.store(value, _address(builder, array, index), align=8)
    return cgutils.voidptr_t(None)


def _skip(context: Any, array: Any, count: Any) -> Any:
    """`array[count:]` for a pointer."""
    return array(array, _INT), lambda context, builder, _, arguments: builder.gep(arguments[0], [arguments[1]])


skip: Any = intrinsic(_skip)


def _define(python_operator: Any, instruction: str) -> None:
    primitive = _primitive(_LANES(_LANES, _LANES), lambda b, x, y: getattr(b, instruction)(x, y))

    @overload(python_operator, jit_options={"forceinline": True})
    def _(x, y):  # type: ignore[no-untyped-def]  # numba compares this signature with the lambda's
        return (lambda x, y: primitive(x, y)) if x == y == _LANES else None


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function for use by other compiled functions. It can neither allocate nor raise."""
    unwrapped: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    compiled: Any = njit(function, **BARE, **unwrapped)
    template = compiled.get_call_template
    # numba would compile it again for each constant that it is called with.
    compiled.get_call_template = lambda arguments, named: template(tuple(map(types.unliteral, arguments)), named)
    return compiled


@kernel
def add_scaled(target: Floats, source: Floats, factor: float, blocks: int) -> None:
    """`target += factor * source`, for so many times LANES numbers."""
    for block in range(blocks):
        store(target, block, multiply_add(splat(factor), load(source, block), load(target, block)))
