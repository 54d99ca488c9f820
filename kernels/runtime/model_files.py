"""Reading a user's model so that nothing of it stays on disk.

ONNX Runtime maps external data into memory. A file that is then overwritten changes the answers,
and one that is cut short ends the process.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from google.protobuf.message import DecodeError, Message
from onnx import ModelProto, TensorProto, helper

from tensorserve.kernels.arrays import Array
from tensorserve.kernels.errors import excerpt
from tensorserve.kernels.runtime.faults import GraphError
from tensorserve.kernels.runtime.paths import real_path

_HOLDERS = {
    *("graph", "functions", "node", "attribute", "attribute_proto", "g", "graphs", "t", "tensors"),
    *("initializer", "sparse_initializer", "sparse_tensor", "sparse_tensors", "values", "indices"),
}
"""The fields through which a model can hold a tensor."""
_SMALL_BYTES = 1024
"""Shape inference reads small tensors, and can do so only where they lie in the graph."""


class ModelFiles:
    """Holds what was read until the session, which copies it, is open."""

    def __init__(self, path: Path, graph: ModelProto | None) -> None:
        """`graph` stands in for the file's own. It is left as it is."""
        self._path = path
        self._files: dict[str, Array] = {}
        self.model: bytes | Path = path
        if graph is None and path.suffix == ".ort":
            return  # This format has no external data, and is read whole.
        model = self._parse() if graph is None else graph
        if not any(_external_tensors(model)):
            self.model = path if graph is None else graph.SerializeToString()
            return
        if graph is not None:
            model = ModelProto()
            model.CopyFrom(graph)
        self._gather(model)
        self.model = model.SerializeToString()

    def supply(self, options: ort.SessionOptions) -> None:
        if files := self._files:
            sizes = [len(data) for data in files.values()]
            options.add_external_initializers_from_files_in_memory(
                list(files), list(files.values()), sizes
            )

    def _parse(self) -> ModelProto:
        try:
            return onnx.load_model(self._path, "protobuf", load_external_data=False)
        except DecodeError:
            raise GraphError("it is not an ONNX model, or is cut short") from None
        except OSError as error:
            raise GraphError(f"it cannot be read: {error.strerror}") from None

    def _gather(self, model: ModelProto) -> None:
        """ONNX Runtime takes only the main graph's weights from memory; the rest go inline."""
        weights = {id(tensor): tensor for tensor in model.graph.initializer}
        for tensor in _external_tensors(model):
            data = self._read(tensor)
            tensor.ClearField("external_data")
            if id(tensor) in weights and len(data) > _SMALL_BYTES:
                name = f"weights{len(self._files)}"
                self._files[name] = data
                tensor.external_data.add(key="location", value=name)
            else:
                tensor.raw_data = data.tobytes()
                tensor.data_location = TensorProto.DEFAULT

    def _read(self, tensor: TensorProto) -> Array:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        source = f"the external data {excerpt(location)}"
        try:
            file = real_path(self._path.parent / location)
            # A download cache links the model and its data to files in one other folder.
            folders = real_path(self._path.parent), real_path(self._path).parent
            if Path(location).is_absolute() or not any(map(file.is_relative_to, folders)):
                raise GraphError(f"{source} lies outside the model's folder")
            if not file.is_file():
                raise GraphError(f"{source} is missing")
            offset = int(entries.get("offset", 0))
            length = int(entries.get("length", 0)) or _size(tensor)
            if min(offset, length) >= 0 and offset + length <= file.stat().st_size:
                data = np.fromfile(file, np.uint8, length, offset=offset)
                if len(data) == length:
                    return data
        except OSError as error:
            raise GraphError(f"{source} cannot be read: {error.strerror}") from None
        except (ValueError, KeyError):
            raise GraphError(f"{source} is not validly described") from None
        raise GraphError(f"{source} is cut short: it lacks {excerpt(tensor.name)}")


def _size(tensor: TensorProto) -> int:
    name = TensorProto.DataType.Name(tensor.data_type)
    bits = 8 * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    # These types are packed, where NumPy gives each element a byte.
    bits = 4 if name.endswith(("INT4", "4E2M1")) else 2 if name.endswith("INT2") else bits
    return -(-int(np.prod(tensor.dims, dtype=object)) * bits // 8)


def _external_tensors(message: Message) -> Iterator[TensorProto]:
    if isinstance(message, TensorProto):
        if message.data_location == TensorProto.EXTERNAL:
            yield message
        return
    for field, held in message.ListFields():
        if field.name in _HOLDERS:
            for each in [held] if isinstance(held, Message) else held:
                yield from _external_tensors(each)
