"""What kernels need from the processor besides arithmetic: pointers, atomics and modes."""

import itertools
import operator
from typing import Any, Protocol, Self

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, type_callable

from samebits.device.cpu.target import IS_X86

_VOID, _I32, _I64 = ir.VoidType(), ir.IntType(32), ir.IntType(64)
_BYTES = ir.IntType(8).as_pointer()


class Pointer(Protocol):
    """How a kernel declares a pointer argument. Adding n moves it by n elements, as in C."""

    def __add__(self, count: int) -> Self: ...
    def __getitem__(self, index: int) -> Any: ...
    def __setitem__(self, index: int, value: Any) -> None: ...


class Floats(Pointer, Protocol):
    """To float32."""


class Ints(Pointer, Protocol):
    """To int64."""


class Stored(Pointer, Protocol):
    """To the storage format that the kernel was compiled for."""


def call_intrinsic(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _operation(signature: Any, emit: Any) -> Any:
    """An intrinsic from `signature(*types)` and `emit(builder, *values)`."""

    def define(_: Any, *kinds: Any) -> Any:
        return signature(*kinds), lambda _, builder, __, values: emit(builder, *values)

    by_arity = [
        lambda _: define(_),
        lambda _, a: define(_, a),
        lambda _, a, b: define(_, a, b),
        lambda _, a, b, c: define(_, a, b, c),
        lambda _, a, b, c, d: define(_, a, b, c, d),
    ]
    return intrinsic(by_arity[signature.__code__.co_argcount])


def _pointer_cast(element: Any, llvm_element: Any) -> Any:
    return _operation(
        lambda pointer: types.CPointer(element)(pointer),
        lambda builder, pointer: builder.bitcast(pointer, llvm_element.as_pointer()),
    )


as_ints = _pointer_cast(types.int64, _I64)
as_words = _pointer_cast(types.int32, _I32)
as_bytes = _pointer_cast(types.uint8, ir.IntType(8))
as_shorts = _pointer_cast(types.int16, ir.IntType(16))
as_bfloats = _pointer_cast(types.uint16, ir.IntType(16))

address_of = _operation(lambda pointer: types.int64(pointer), lambda b, p: b.ptrtoint(p, _I64))
like = _operation(
    lambda pointer, address: pointer(pointer, types.int64),
    lambda builder, pointer, address: builder.inttoptr(address, pointer.type),
)
"""like(pointer, address): a pointer of the same type, to that address."""


def _prefetch(locality: int) -> Any:
    hints = (_I32(0), _I32(locality), _I32(1))  # for reading, and as data
    return _operation(
        lambda address: types.void(types.int64),
        lambda b, address: call_intrinsic(
            b, "llvm.prefetch.p0", _VOID, b.inttoptr(address, _BYTES), *hints
        ),
    )


prefetch = _prefetch(2)
"""Start reading an address into the second-level cache. Any address is harmless."""
prefetch_near = _prefetch(3)
"""The same, into the first-level cache."""

atomic_add = _operation(
    lambda pointer, count: types.int64(pointer, types.int64),
    lambda builder, pointer, count: builder.atomic_rmw("add", pointer, count, "acq_rel"),
)
atomic_load = _operation(
    lambda pointer: types.int64(pointer),
    lambda builder, pointer: builder.load_atomic(pointer, "acquire", 8),
)


def _emit_pause(builder: Any) -> None:
    if IS_X86:
        call_intrinsic(builder, "llvm.x86.sse2.pause", _VOID)
    else:
        call_intrinsic(builder, "llvm.aarch64.hint", _VOID, _I32(1))


pause = _operation(lambda: types.void(), _emit_pause)


def _emit_call(builder: Any, address: Any, *arguments: Any) -> None:
    signature = ir.FunctionType(_VOID, [argument.type for argument in arguments])
    builder.call(builder.inttoptr(address, signature.as_pointer()), arguments)


call = _operation(lambda address: types.void(types.int64), _emit_call)
call_kernel = _operation(
    lambda address, task, scratch, words: types.void(types.int64, types.int64, scratch, words),
    _emit_call,
)

IEEE_MODE = 0x1F80 if IS_X86 else 0
"""Round to nearest, keep subnormals, and trap on nothing."""


def _emit_swap_mode(builder: Any, mode: Any) -> Any:
    if not IS_X86:
        previous = call_intrinsic(builder, "llvm.aarch64.get.fpcr", _I64)
        call_intrinsic(builder, "llvm.aarch64.set.fpcr", _VOID, mode)
        return previous
    register = cgutils.alloca_once(builder, _I32)
    call_intrinsic(builder, "llvm.x86.sse.stmxcsr", _VOID, builder.bitcast(register, _BYTES))
    previous = builder.zext(builder.load(register), _I64)
    builder.store(builder.trunc(mode, _I32), register)
    call_intrinsic(builder, "llvm.x86.sse.ldmxcsr", _VOID, builder.bitcast(register, _BYTES))
    return previous


swap_float_mode = _operation(lambda mode: types.int64(types.int64), _emit_swap_mode)
"""Set this thread's floating-point mode, and return the one that it had."""


def unpacker(result: Any) -> Any:
    """An intrinsic that reads a tuple from a pointer to int64. Its fields are types of eight bytes,
    or tuples of those."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        places = itertools.count()

        def read(kind: Any) -> Any:
            if isinstance(kind, types.BaseTuple):
                return context.make_tuple(builder, kind, list(map(read, kind)))
            word = builder.gep(values[0], [_I64(next(places))])
            return builder.load(builder.bitcast(word, context.get_value_type(kind).as_pointer()))

        return read(result)

    return intrinsic(lambda _, words: (result(words), emit))


@type_callable(operator.add)
def _type_pointer_sum(_: Any) -> Any:
    def result(pointer: Any, count: Any) -> Any:
        moves = isinstance(pointer, types.CPointer) and isinstance(count, types.Integer)
        return pointer(pointer, types.int64) if moves else None

    return result


@lower_builtin(operator.add, types.CPointer, types.int64)
def _lower_pointer_sum(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(values[0], [values[1]])
