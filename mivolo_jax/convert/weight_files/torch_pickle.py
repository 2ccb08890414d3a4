"""Reading `torch.save` files without PyTorch, and without executing code from them.

Unpickling imports nothing. An allow-list of globals (tensors, ordered dicts, NumPy scalars) maps to
functions in this module. Every other global becomes an `OpaqueObject`, which only stores data.
"""

import functools
import io
import math
import mmap
import pickle
import pickletools
import re
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

_MAX_PICKLE_BYTES = 16 * 2**20  # excludes the tensor data, which is stored outside the pickle
_MAX_NESTING_DEPTH = 200
_MAX_STACK_SIZE = 100_000
_MAX_EXPANDED_TUPLE_SIZE = 1_000_000
_MAX_COMPRESSION_RATIO = 100
_MAX_TENSOR_RANK = 8
_ELEMENT_INDEX_LIMIT = 2**40  # the exclusive upper bound of an offset, an axis length or a stride
_LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {
    "DoubleStorage": np.float64,
    "FloatStorage": np.float32,
    "HalfStorage": np.float16,
    "BFloat16Storage": ml_dtypes.bfloat16,
    "LongStorage": np.int64,
    "IntStorage": np.int32,
    "ShortStorage": np.int16,
    "CharStorage": np.int8,
    "ByteStorage": np.uint8,
    "BoolStorage": np.bool_,
}


class NestingLimitError(ValueError):
    """A pickled object is so deeply nested that hashing or freeing it could crash or hang."""


class OpaqueObject(dict):
    """A placeholder for a pickled object of any class. It stores data and runs no pickled code.

    It subclasses dict, so that it can store the items of an object that was a mapping.

    Attributes:
        class_name: The name of the original class.
        state: The pickled state, which is usually a dict of attributes.
        arguments: The positional arguments of the constructor.
    """

    class_name = ""
    state: Any = None
    arguments: tuple[Any, ...] = ()

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __call__(self, *arguments: Any) -> "OpaqueObject":
        return OpaqueObject(*arguments)

    def _discard_items(self, items: Any) -> None:
        """Ignore `items`. pickle calls the aliases below to fill a list or a set."""

    append = extend = add = _discard_items


@dataclass(frozen=True, slots=True)
class LazyTensor:
    """A tensor in a storage, which is PyTorch's term for a flat buffer that tensors can share.

    The storage is read on demand, so unused tensors such as optimizer state are never loaded.

    Attributes:
        read_storage: Returns the storage's bytes.
        dtype: The element type.
        offset: The index of the first element in the storage.
        shape: The length of each axis.
        strides: The stride of each axis, in elements.
    """

    read_storage: Callable[[], Any]
    dtype: np.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def to_numpy(self) -> np.ndarray:
        """Return an array that shares the storage's memory. Raise `ValueError` if out of bounds."""
        data, item_size = self.read_storage(), self.dtype.itemsize
        is_in_range = all(
            type(number) is int and 0 <= number < _ELEMENT_INDEX_LIMIT
            for number in (self.offset, *self.shape, *self.strides)
        )
        if not is_in_range or len(self.shape) > _MAX_TENSOR_RANK:
            raise ValueError("a tensor has an invalid offset, shape or stride")
        element_count = math.prod(self.shape)
        if not element_count:
            return np.zeros(self.shape, self.dtype)
        last_index = self.offset + sum(
            (length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True)
        )
        if max(last_index + 1, element_count) * item_size > len(data):
            raise ValueError("a tensor is larger than its storage")
        byte_strides = [stride * item_size for stride in self.strides]
        return np.ndarray(self.shape, self.dtype, data, self.offset * item_size, byte_strides)


def _rebuild_tensor(
    storage: Any, offset: int, shape: Any, strides: Any, *unused_arguments: Any
) -> LazyTensor:
    """`storage` is the (reader, dtype) pair from `_RestrictedUnpickler.persistent_load`."""
    read_storage, dtype = storage
    return LazyTensor(read_storage, dtype, offset, tuple(shape), tuple(strides))


def _rebuild_numpy_scalar(dtype: OpaqueObject, data: bytes) -> Any:
    """Return a float, integer or boolean NumPy scalar as a Python value, and any other as None."""
    type_code = dtype.arguments[0]  # the type and the size in bytes, such as "f8"
    if not re.fullmatch(r"[fiub][1248]", type_code):
        return None
    return np.frombuffer(data, type_code).item()


def _rebuild_ordered_dict(*items: Any) -> OpaqueObject:
    ordered_dict = OpaqueObject()
    ordered_dict.update(*items)
    return ordered_dict


_ALLOWED_GLOBALS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor": _rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *unused_arguments: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *unused_arguments: tensor,
    "collections.OrderedDict": _rebuild_ordered_dict,
    "numpy.core.multiarray.scalar": _rebuild_numpy_scalar,
    "numpy._core.multiarray.scalar": _rebuild_numpy_scalar,
    "_codecs.encode": lambda text, encoding: text.encode("latin-1"),
}


class _RestrictedUnpickler(pickle.Unpickler):
    """Unpickles `data` without imports. `read_storage` returns the bytes for a storage key."""

    def __init__(self, data: bytes, read_storage: Callable[[str], Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._read_storage = read_storage
        self.item_sizes: dict[str, int] = {}  # bytes per element, by storage key

    def find_class(self, module: str, name: str) -> Any:
        if function := _ALLOWED_GLOBALS.get(f"{module}.{name}"):
            # A pickle can set attributes on the result. The wrapper keeps `function` unmodified.
            return lambda *arguments: function(*arguments)
        return type("OpaqueObject", (OpaqueObject,), {"class_name": name})

    def persistent_load(self, persistent_id: Any) -> Any:
        _, storage_class, key, *_ = persistent_id
        dtype = np.dtype(_STORAGE_DTYPES.get(storage_class.class_name, np.uint8))
        self.item_sizes[key] = dtype.itemsize
        return functools.partial(self._read_storage, key), dtype


class _NestingChecker:
    """Simulates the unpickler's stack, to enforce the nesting limits before unpickling.

    Each object is represented by (depth, size). A tuple's size is its recursive element count,
    which is the cost of hashing it. Any other object has size 1.
    """

    def __init__(self) -> None:
        self._stack: list[tuple[int, int]] = []
        self._mark_indices: list[int] = []
        self._memo: dict[int, tuple[int, int]] = {}

    def apply_opcode(self, opcode: pickletools.OpcodeInfo, argument: Any) -> None:
        """Simulate `opcode` with its `argument`, and raise `NestingLimitError` past a limit."""
        stack = self._stack
        if opcode.name == "MARK":
            self._mark_indices.append(len(stack))
        elif opcode.name.endswith("GET"):
            stack.append(self._memo[argument])
        elif opcode.name.endswith("PUT") or opcode.name == "MEMOIZE":
            self._memo[len(self._memo) if argument is None else argument] = stack[-1]
        else:
            self._replace_operands(opcode)
        if len(self._mark_indices) > _MAX_NESTING_DEPTH or len(stack) > _MAX_STACK_SIZE:
            raise NestingLimitError

    def _replace_operands(self, opcode: pickletools.OpcodeInfo) -> None:
        """Pop the operands of `opcode` and push its results."""
        start_index = len(self._stack) - len(opcode.stack_before)
        if pickletools.markobject in opcode.stack_before:
            start_index = self._mark_indices.pop() - opcode.stack_before.index(
                pickletools.markobject
            )
        operands = self._stack[start_index:]
        del self._stack[start_index:]
        depths = [depth + 1 for depth, _ in operands]
        if operands and opcode.name.startswith(("APPEND", "SETITEM", "ADDITEMS", "BUILD")):
            depths[0] -= 1  # the first operand is the container, which is modified in place
        result_depth, result_size = max(depths, default=0), 1
        if "TUPLE" in opcode.name:
            result_size += sum(size for _, size in operands)
        if result_depth > _MAX_NESTING_DEPTH or result_size > _MAX_EXPANDED_TUPLE_SIZE:
            raise NestingLimitError
        self._stack += [(result_depth, result_size)] * len(opcode.stack_after)


def _read_validated_pickle(stream: Any) -> bytes:
    """Read one pickle from `stream`, and check that loading it needs only bounded memory."""
    start_offset, nesting_checker = stream.tell(), _NestingChecker()
    buffer = io.BytesIO(stream.read(_MAX_PICKLE_BYTES))
    argument: Any
    for opcode_index, (opcode, argument, _) in enumerate(pickletools.genops(buffer)):
        # The unpickler allocates its memo table up to the largest index that a PUT opcode uses.
        if opcode.name.endswith("PUT") and argument > opcode_index + 1:
            raise ValueError(f"its pickle has the out-of-range memo index {argument}")
        if opcode.name.startswith("EXT"):
            raise ValueError(f"its pickle has the unsupported opcode {opcode.name}")
        if opcode.name == "FRAME" and argument > _MAX_PICKLE_BYTES:
            raise ValueError(f"its pickle has an oversized frame of {argument} bytes")
        nesting_checker.apply_opcode(opcode, argument)
    stream.seek(start_offset + buffer.tell())
    return buffer.getvalue()[: buffer.tell()]


def load_file(path: Path) -> Any:
    """Unpickle the `torch.save` file at `path`. A corrupt file can raise any exception.

    Returns:
        The saved object, with `LazyTensor` for tensors and `OpaqueObject` for class instances.
    """
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
        if not is_zip:
            return _load_legacy_format(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    archive = zipfile.ZipFile(path)
    uncompressed_bytes = sum(member.file_size for member in archive.infolist())
    if uncompressed_bytes > _MAX_COMPRESSION_RATIO * path.stat().st_size:
        raise ValueError(f"it decompresses to over {_MAX_COMPRESSION_RATIO} times its size")
    member_names = archive.namelist()
    pickle_name = next((name for name in member_names if name.endswith("/data.pkl")), None)
    if pickle_name is None:
        raise ValueError("it is a zip archive without the data.pkl that torch.save writes")
    prefix = pickle_name.removesuffix("data.pkl")
    if f"{prefix}byteorder" in member_names and archive.read(f"{prefix}byteorder") != b"little":
        raise ValueError("it was written on a big-endian machine")
    if archive.getinfo(pickle_name).file_size > _MAX_PICKLE_BYTES:
        raise ValueError(f"its pickle exceeds the limit of {_MAX_PICKLE_BYTES >> 20} MiB")
    read_storage = functools.cache(lambda key: archive.read(f"{prefix}data/{key}"))
    pickle_bytes = _read_validated_pickle(io.BytesIO(archive.read(pickle_name)))
    return _RestrictedUnpickler(pickle_bytes, read_storage).load()


def _load_legacy_format(data: mmap.mmap) -> Any:
    """Load the format from before PyTorch 1.6: five pickles, then the length-prefixed storages."""
    storages: dict[str, memoryview] = {}

    def read_next_pickle() -> _RestrictedUnpickler:
        return _RestrictedUnpickler(_read_validated_pickle(data), storages.__getitem__)

    if read_next_pickle().load() != _LEGACY_MAGIC_NUMBER:
        raise ValueError("it is a pickle without the magic number that torch.save writes")
    read_next_pickle()  # skips the protocol version
    read_next_pickle()  # skips the system information
    object_unpickler = read_next_pickle()
    saved_object = object_unpickler.load()
    storage_keys = read_next_pickle().load()
    for key in storage_keys:
        byte_count = int.from_bytes(data.read(8), "little") * object_unpickler.item_sizes[key]
        if data.tell() + byte_count > len(data):
            raise ValueError("a storage extends past the end of the file")
        storages[key] = memoryview(data)[data.tell() : data.tell() + byte_count]
        data.seek(byte_count, io.SEEK_CUR)
    return saved_object
