"""Lets kernels read a tree of NamedTuples, lists, arrays and numbers through a pointer.

Numba passes a tuple as all the words of all its members, and its type includes their number. Here the tree is written
once into an array of words. A tuple is then one pointer, and a list has one type whatever its length, so one compiled
pass serves every model. Kernels use attributes, `len` and indices as Python would, and nothing checks an index.
"""

import operator
import struct
from functools import cache
from typing import Any, TypeVar, cast

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    NativeValue,
    infer_getattr,
    lower_builtin,
    lower_getattr_generic,
    models,
    register_model,
    type_callable,
    typeof_impl,
    unbox,
)

Tree = TypeVar("Tree", bound=tuple[Any, ...])

_WORD = ir.IntType(64)


def by_reference(tree: Tree) -> Tree:
    """An argument that stands for `tree` in a kernel. A list has at least one item, and all have the same types."""
    return cast(Tree, _Reference(tree))


class _Reference:
    """A tuple's members lie one after the other. An array is its address and shape, a list its address and length."""

    def __init__(self, tree: tuple[Any, ...]) -> None:
        self.tree = tree
        self._blocks: list[Any] = []  # These and the tree keep alive what the words point to.
        self.address = self._write([tree])

    def _write(self, items: list[Any]) -> int:
        words: list[int] = []
        for item in items:
            self._append(item, words)
        block = np.array(words, np.int64)
        self._blocks.append(block)
        return block.ctypes.data

    def _append(self, record: Any, words: list[int]) -> None:
        record_class: Any = type(record)
        for value, is_float in zip(record, _float_members(record_class), strict=True):
            if isinstance(value, np.ndarray):
                words += value.ctypes.data, *value.shape
            elif isinstance(value, tuple):
                self._append(value, words)
            elif isinstance(value, list):
                words += self._write(value), len(value)
            elif is_float:
                words += struct.unpack("q", struct.pack("d", value))
            else:
                words.append(operator.index(value))


@cache
def _float_members(record_class: Any) -> list[bool]:
    """The annotation decides, so that a 1 in the place of a 1.0 makes no other type."""
    return [annotation is float for annotation in record_class.__annotations__.values()]


class _RecordType(types.Type):  # type: ignore[misc]
    def __init__(self, name: str, members: dict[str, Any]) -> None:
        self.members, self.offsets, self.words = members, {}, 0
        for member, member_type in members.items():
            self.offsets[member] = self.words
            self.words += _count_words(member_type)
        super().__init__(f"{name}({', '.join(f'{member}: {each}' for member, each in members.items())})")


class _ListType(types.Type):  # type: ignore[misc]
    def __init__(self, item: _RecordType) -> None:
        self.item, self.words = item, 2
        super().__init__(f"list({item})")


def _count_words(member_type: Any) -> int:
    if isinstance(member_type, _RecordType | _ListType):
        return member_type.words
    return 1 + member_type.ndim if isinstance(member_type, types.Array) else 1


def _type_of(value: Any, is_float: bool = False) -> Any:
    if isinstance(value, np.ndarray):
        if not value.flags.c_contiguous:
            raise TypeError("kernels need contiguous arrays")
        return _array_type(value.dtype, value.ndim)
    if isinstance(value, tuple):
        members = map(_type_of, value, _float_members(type(value)))
        return _record_type(type(value), *members)
    if isinstance(value, list):
        if len(kinds := set(map(_type_of, value))) != 1:
            raise TypeError(f"a list needs items of one type, but has {len(kinds)} types")
        return _ListType(*kinds)
    return types.float64 if is_float else types.int64


@cache
def _array_type(dtype: Any, dimensions: int) -> Any:
    return types.Array(from_dtype(dtype), dimensions, "C")


@cache
def _record_type(record_class: Any, *members: Any) -> _RecordType:
    return _RecordType(record_class.__name__, dict(zip(record_class._fields, members, strict=True)))


class _PointerModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _WORD.as_pointer())


class _Members(AttributeTemplate):  # type: ignore[misc]
    key = _RecordType

    def generic_resolve(self, record: _RecordType, name: str) -> Any:
        return record.members.get(name)


def _emit_word(builder: Any, pointer: Any, index: int) -> Any:
    """The words never change, so LLVM may lift their loads out of loops."""
    word = builder.load(builder.gep(pointer, [_WORD(index)]))
    word.set_metadata("invariant.load", builder.module.add_metadata([]))
    return word


def _emit_member(context: Any, builder: Any, record: _RecordType, pointer: Any, name: str) -> Any:
    member, start = record.members[name], builder.gep(pointer, [_WORD(record.offsets[name])])
    if isinstance(member, _RecordType | _ListType):
        return start
    if isinstance(member, types.Array):
        return _emit_array(context, builder, member, start)
    return builder.bitcast(_emit_word(builder, start, 0), context.get_value_type(member))


def _emit_array(context: Any, builder: Any, array_type: Any, start: Any) -> Any:
    array, item = context.make_array(array_type)(context, builder), context.get_data_type(array_type.dtype)
    shape = [_emit_word(builder, start, 1 + axis) for axis in range(array_type.ndim)]
    strides = [_WORD(context.get_abi_sizeof(item))]
    for size in reversed(shape[1:]):
        strides.insert(0, builder.mul(strides[0], size))
    data = builder.inttoptr(_emit_word(builder, start, 0), item.as_pointer())
    context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=strides[-1], meminfo=None)
    return array._getvalue()


def _emit_item(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    first = builder.inttoptr(_emit_word(builder, arguments[0], 0), _WORD.as_pointer())
    index = context.cast(builder, arguments[1], signature.args[1], types.int64)
    return builder.gep(first, [builder.mul(index, _WORD(signature.return_type.words))])


def _emit_unbox(record: _RecordType, reference: Any, unboxing: Any) -> Any:
    address = unboxing.pyapi.object_getattr_string(reference, "address")
    pointer = unboxing.builder.inttoptr(unboxing.pyapi.long_as_longlong(address), _WORD.as_pointer())
    unboxing.pyapi.decref(address)
    return NativeValue(pointer)


typeof_impl.register(_Reference)(lambda reference, _: _type_of(reference.tree))
unbox(_RecordType)(_emit_unbox)
register_model(_RecordType)(_PointerModel)
register_model(_ListType)(_PointerModel)
infer_getattr(_Members)
lower_getattr_generic(_RecordType)(_emit_member)
type_callable(len)(lambda _: lambda items: types.int64 if isinstance(items, _ListType) else None)
lower_builtin(len, _ListType)(lambda context, builder, signature, arguments: _emit_word(builder, arguments[0], 1))
type_callable(operator.getitem)(lambda _: lambda items, index: items.item if isinstance(items, _ListType) else None)
lower_builtin(operator.getitem, _ListType, types.Integer)(_emit_item)
