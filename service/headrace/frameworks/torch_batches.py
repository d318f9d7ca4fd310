"""Turns rows of a Batch into PyTorch's tensors, in containers that leave a DataLoader's workers cheaply."""

from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import get_worker_info
from torch.utils.data._utils.collate import default_collate_fn_map

from headrace.errors import ConfigError
from headrace.features.batch import Column
from headrace.frameworks.numpy import Array, NumpyBatch, to_numpy
from headrace.readers.batcher import BatchSlices
from headrace.readers.options import Selection

_MAX_PIPED_BYTES = 2**18


class Ragged(NamedTuple):
    """Rows of any length, as `torch.nn.EmbeddingBag` takes them."""

    values: Any
    """The items of all rows. For an array of arrays it is another Ragged, with a row for each inner array."""
    offsets: Any
    """Where each row starts in `values`."""


class _Piped:
    """A container whose small tensors leave a worker inside its pickle.

    PyTorch would give each a block of shared memory and a file descriptor, which is slow, and wide batches
    would run out of descriptors. The trainer gets plain containers, which every part of PyTorch knows.
    """

    plain: type

    def __copy__(self) -> Self:
        """A DataLoader copies each container once, in the process that has read it."""
        return (type(self) if get_worker_info() else self.plain)(self)  # type: ignore[no-any-return]

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self, dict):
            return dict, ([(name, _piped(value)) for name, value in self.items()],)
        return list, (list(map(_piped, self)),)  # type: ignore[call-overload]


class _Features(_Piped, dict[str, Any]):
    plain = dict


class _FeaturesAndLabel(_Piped, list[Any]):
    plain = list


class _PipedTensor(NamedTuple):
    array: NDArray[Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_numpy, (self.array,)


def _piped(value: Any) -> Any:
    if isinstance(value, Ragged):
        return Ragged(*map(_piped, value))
    if type(value) is torch.Tensor:
        try:
            array = value.numpy()
        except (TypeError, RuntimeError):  # A collate_fn has put in what NumPy cannot hold, such as bfloat16.
            return value
        return _PipedTensor(array) if array.nbytes <= _MAX_PIPED_BYTES else value
    return value


def torch_batches(selection: Selection, slices: BatchSlices) -> list[Any]:
    return list(map(_batch, to_numpy(selection, slices)))


def _batch(batch: NumpyBatch) -> Any:
    if isinstance(batch, tuple):
        return _FeaturesAndLabel([_batch(batch[0]), *map(_feature, batch[1:])])
    return _Features(zip(batch, map(_feature, batch.values()), strict=True))


def _feature(array: Array) -> Any:
    if not isinstance(array, Column):
        return _from_numpy(array)
    ragged = _from_numpy(array.values)
    for splits in reversed(array.row_splits):
        ragged = Ragged(ragged, _from_numpy(splits[:-1]))
    return ragged


def _from_numpy(array: NDArray[Any]) -> Any:
    """No tensor holds strings, so they stay as they are."""
    return array if array.dtype == np.object_ else torch.from_numpy(array)


def _refuse_to_collate(batches: Any, **options: Any) -> NoReturn:
    raise ConfigError("to_torch() gives whole batches, so its DataLoader needs batch_size=None")


# By default a DataLoader would stack the batches in ones, and losses would broadcast without an error.
# `default_collate` documents this table as the way to extend it.
default_collate_fn_map[_Features] = _refuse_to_collate
