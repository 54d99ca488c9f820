"""NumPy's .npy and .npz formats, read without copying and never through pickle."""

import io
import math
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Mapping
from functools import lru_cache

import numpy as np
from numpy.lib import format as npy_format

from tensorserve.codecs.shapes import declared_shape
from tensorserve.errors import UnreadableError
from tensorserve.kernels.arrays import Array, DType, Shape, as_array, contiguous
from tensorserve.kernels.errors import InvalidTypeError, TensorserveError

Buffer = bytes | memoryview

_MAX_HEADER_BYTES = 10_012
_MAX_MEMBERS = 1024
_MAX_DIRECTORY_BYTES = 2**20
_HEADER_READERS = {
    (1, 0): npy_format.read_array_header_1_0,
    (2, 0): npy_format.read_array_header_2_0,
    # It differs only in allowing UTF-8 in the names of fields.
    (3, 0): npy_format.read_array_header_2_0,
}


def raw_bytes(array: Array) -> memoryview:
    """Row-major. ONNX Runtime exists only for little-endian machines, so that is the order."""
    return contiguous(array).reshape(-1).view(np.uint8).data


def from_raw_bytes(data: Buffer, dtype: np.dtype[np.generic]) -> Array:
    # Any byte but 0 is true, while NumPy and ONNX Runtime expect exactly 1.
    return np.frombuffer(data, np.uint8) != 0 if dtype.kind == "b" else np.frombuffer(data, dtype)


@lru_cache(maxsize=128)
def _read_header(header: bytes) -> tuple[Shape, bool, DType]:
    """NumPy parses it as Python source, which takes longer than a small request's work."""
    file = io.BytesIO(header)
    return _HEADER_READERS[npy_format.read_magic(file)](file)


def read_npy(content: Buffer, name: str) -> Array:
    # After the magic and the version comes the header's length: 2 bytes in version 1, later 4.
    text_start = 10 if content[6:7] == b"\x01" else 12
    data_start = text_start + int.from_bytes(content[8:text_start], "little")
    try:
        shape, fortran, dtype = _read_header(bytes(content[: min(data_start, _MAX_HEADER_BYTES)]))
    except (
        ValueError,
        KeyError,
        TypeError,
        IndexError,
        SyntaxError,
        RecursionError,
        tokenize.TokenError,
    ):
        raise UnreadableError(f"{name} is not a .npy file", name) from None
    if dtype.hasobject:
        raise UnreadableError(f"{name} is a pickled array, which is refused", name)
    if dtype.kind not in "biufc" or dtype.itemsize > (16 if dtype.kind == "c" else 8):
        raise InvalidTypeError(
            f"{name} has dtype {dtype.name}; use bool, an integer, a float or a complex type", name
        )
    data = memoryview(content)[data_start:]
    size = math.prod(declared_shape(shape, name)) * dtype.itemsize
    if len(data) != size:
        raise UnreadableError(
            f"the header of {name} promises {size} bytes, and {len(data)} follow", name
        )
    return as_array(from_raw_bytes(data, dtype).reshape(shape, order="F" if fortran else "C"), name)


class _Archive(io.BytesIO):
    """`zipfile` makes an object of every entry in the directory before they can be counted."""

    listed = False

    def read(self, size: int | None = -1) -> bytes:
        if not self.listed and (size or 0) > _MAX_DIRECTORY_BYTES:
            raise _bad_members()
        return super().read(size)


def _bad_members() -> UnreadableError:
    return UnreadableError(f"an .npz must hold at most {_MAX_MEMBERS} arrays, with distinct names")


def read_npz(content: Buffer, allow: Callable[[int, int], None]) -> dict[str, Array]:
    """`allow` is told the total and the added bytes before anything is expanded, and may raise."""
    try:
        with zipfile.ZipFile(file := _Archive(content)) as archive:
            members, file.listed = archive.infolist(), True
            names = [member.filename.removesuffix(".npy") for member in members]
            if len(set(names)) != len(names) or len(names) > _MAX_MEMBERS:
                raise _bad_members()
            if any(
                m.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for m in members
            ):
                raise UnreadableError("an .npz must be stored or deflated, as NumPy writes it")
            size = sum(member.file_size for member in members)
            allow(size, size)
            # Reading with a size keeps a member to the size that it declared.
            contents = [archive.open(member).read(member.file_size) for member in members]
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        RuntimeError,
        OSError,
        OverflowError,
        ValueError,
    ) as error:
        if isinstance(error, TensorserveError):
            raise
        raise UnreadableError(f"the body is not an .npz file: {str(error)[:100]}") from None
    return {name: read_npy(each, name[:80]) for name, each in zip(names, contents, strict=True)}


@lru_cache(maxsize=128)
def _write_header(shape: Shape, dtype: DType) -> bytes:
    header = io.BytesIO()
    description = {"descr": dtype.str, "fortran_order": False, "shape": shape}
    npy_format.write_array_header_1_0(header, description)
    return header.getvalue()


def write_npy(array: Array) -> list[Buffer]:
    """The format has no bfloat16, so that is written as the float32 of the same value."""
    if array.dtype.kind == "V":
        array = array.astype(np.float32)
    return [_write_header(array.shape, array.dtype), raw_bytes(array)]


def write_npz(arrays: Mapping[str, Array]) -> list[Buffer]:
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                for part in write_npy(array):
                    member.write(part)
    return [file.getbuffer()]
