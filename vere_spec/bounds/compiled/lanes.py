"""numba types for LANES float64 or SINGLE_LANES float32 numbers in one SIMD value. Strict IEEE: no fast-math."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from vere_spec.bounds.compiled.state import LANES, SINGLE_LANES, Floats

Lanes = Any
"""In annotations: a value of the `LanesType` below."""

BARE: dict[str, Any] = {"error_model": "numpy", "_nrt": False}
"""numba's options for code that needs none of its runtime."""

_INDEX = ir.IntType(32)


class LanesType(types.Type):
    def __init__(self, number: types.Float, count: int) -> None:
        super().__init__(f"Lanes{count}")
        self.dtype, self.count = number, count


@register_model(LanesType)
class LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), kind.count))


_KINDS = {types.float64: LanesType(types.float64, LANES), types.float32: LanesType(types.float32, SINGLE_LANES)}


def _primitive(result: str, parameters: str, emit: Callable[..., Any]) -> Any:
    """A function for compiled code whose body is the LLVM that `emit(builder, *arguments)` writes.

    Its types are letters: Lanes, a Number, an Array of them, an Integer, or Void. The first argument that is lanes or
    an array sets the precision. A number that is given for lanes stands in each of them.
    """

    def typed(*given: Any) -> Any:
        kind = _KINDS[next((each.dtype for each in given if hasattr(each, "dtype")), types.float64)]
        named = {"L": kind, "N": kind.dtype, "A": types.CPointer(kind), "I": types.int64, "V": types.none}
        taken = [
            each if letter == "A" else kind.dtype if letter == "L" and each != kind else named[letter]
            for letter, each in zip(parameters, given, strict=True)
        ]

        def body(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            def converted(letter: str, value: Any) -> Any:
                wanted = context.get_value_type(named[letter])
                if value.type == wanted:
                    return value
                return builder.bitcast(value, wanted) if letter == "A" else _splat(builder, value, wanted)

            return emit(builder, *map(converted, parameters, arguments))

        return named[result](*taken), body

    by_arity = {
        1: lambda context, a: typed(a),
        2: lambda context, a, b: typed(a, b),
        3: lambda context, a, b, c: typed(a, b, c),
        4: lambda context, a, b, c, d: typed(a, b, c, d),
    }
    return intrinsic(by_arity[len(parameters)])


def _splat(builder: Any, number: Any, vector: Any) -> Any:
    first = builder.insert_element(vector(ir.Undefined), number, _INDEX(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INDEX, vector.count)(None))


def _llvm(name: str) -> Callable[..., Any]:
    def emit(builder: Any, *arguments: Any) -> Any:
        vector = arguments[0].type
        kind, suffix = (
            ir.FunctionType(vector, [vector] * len(arguments)),
            f"v{vector.count}{vector.element.intrinsic_name}",
        )
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.{suffix}"), arguments)

    return emit


def _if_less(builder: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", left, right), then, otherwise)


load = _primitive("L", "AI", lambda b, array, i: b.load(b.gep(array, [i]), align=8))
store = _primitive("V", "AIL", lambda b, array, i, x: _store(b, array, i, x))
splat = _primitive("L", "L", lambda b, x: x)
splat_for = _primitive("L", "AL", lambda b, array, x: x)
lane = _primitive("N", "LI", lambda b, x, i: b.extract_element(x, i))
absolute = _primitive("L", "L", _llvm("fabs"))
square_root = _primitive("L", "L", _llvm("sqrt"))
multiply_add = _primitive("L", "LLL", _llvm("fmuladd"))
if_less = _primitive("L", "LLLL", _if_less)
# Where either argument is NaN, these give the second.
least = _primitive("L", "LL", lambda b, x, y: _if_less(b, x, y, x, y))
most = _primitive("L", "LL", lambda b, x, y: _if_less(b, y, x, x, y))


def _store(builder: Any, array: Any, index: Any, value: Any) -> Any:
    builder.store(value, builder.gep(array, [index]), align=8)
    return cgutils.voidptr_t(None)


def _skip(context: Any, array: Any, count: Any) -> Any:
    """`array[count:]` for a pointer."""
    return array(array, types.int64), lambda context, builder, _, arguments: builder.gep(arguments[0], [arguments[1]])


def _retyped(context: Any, array: Any, other: Any) -> Any:
    """The memory of `array`, read as numbers of the type of those in `other`."""
    return other(array, other), lambda context, builder, _, arguments: builder.bitcast(arguments[0], arguments[1].type)


def _as_floats(context: Any, array: Any) -> Any:
    """The same for float64, where no such array is at hand."""
    floats, pointer = types.CPointer(types.float64), ir.DoubleType().as_pointer()
    return floats(array), lambda context, builder, _, arguments: builder.bitcast(arguments[0], pointer)


skip: Any = intrinsic(_skip)
retyped: Any = intrinsic(_retyped)
as_floats: Any = intrinsic(_as_floats)


def _define(python_operator: Any, instruction: str) -> None:
    primitive = _primitive("L", "LL", lambda b, x, y: getattr(b, instruction)(x, y))

    @overload(python_operator, jit_options={"forceinline": True})
    def _(x, y):  # type: ignore[no-untyped-def]  # numba compares this signature with the lambda's
        return (lambda x, y: primitive(x, y)) if isinstance(x, LanesType) or isinstance(y, LanesType) else None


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
