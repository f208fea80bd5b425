"""The list of a solve's step records, which compresses them so that long solves stay in budget."""

import io
import pickle
import zlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor

from pnode._integrator.problem import StepRecord
from pnode._rhs.captures.side_effects import Snapshot

_BLOCK_LENGTH = 256
# A record on a device gets its checksum in a later step, so the latest ones must stay mutable.
_MIN_UNCOMPRESSED_COUNT = 2 * _BLOCK_LENGTH
# A recomputation moves forward from a checkpoint while the adjoint moves backward.
_MAX_CACHED_BLOCKS = 3
# A record shares the objects of these types with others, or depends on their identity.
_REFERENCED_TYPES = (frozenset, Snapshot, Tensor)


class _Block(NamedTuple):
    """`_BLOCK_LENGTH` records as a compressed pickle, and the objects that it refers to."""

    data: bytes
    references: dict[int, Any]

    @staticmethod
    def from_records(records: list[StepRecord]) -> _Block:
        """Compress `records`."""
        references = {}

        def add_reference(value: object) -> int | None:
            if not issubclass(type(value), _REFERENCED_TYPES):
                return None
            references[id(value)] = value
            return id(value)

        file = io.BytesIO()
        pickler = pickle.Pickler(file)
        pickler.persistent_id = add_reference  # type: ignore[method-assign]
        pickler.dump(records)
        return _Block(zlib.compress(file.getvalue(), level=1), references)

    def decompress_records(self) -> list[StepRecord]:
        """Return copies of the records."""
        unpickler = pickle.Unpickler(io.BytesIO(zlib.decompress(self.data)))
        unpickler.persistent_load = self.references.__getitem__  # type: ignore[method-assign]
        return unpickler.load()


class RecordList(Sequence[StepRecord]):
    """A list of records, of which the oldest may be compressed to a tenth of their size."""

    def __init__(self) -> None:
        self._blocks: list[_Block] = []
        self._cached_blocks: OrderedDict[int, list[StepRecord]] = OrderedDict()
        self._compressed_count = 0
        self._latest: list[StepRecord] = []
        self.append = self._latest.append

    def __len__(self) -> int:
        return self._compressed_count + len(self._latest)

    def __iter__(self) -> Iterator[StepRecord]:
        return chain(
            chain.from_iterable(map(_Block.decompress_records, self._blocks)), self._latest
        )

    def __getitem__(self, index: int) -> StepRecord:  # type: ignore[override]
        if index < 0:
            index = range(len(self))[index]
        if index >= self._compressed_count:
            return self._latest[index - self._compressed_count]
        block_index, record_index = divmod(index, _BLOCK_LENGTH)
        cache = self._cached_blocks
        if block_index not in cache:
            if len(cache) == _MAX_CACHED_BLOCKS:
                cache.popitem(last=False)
            cache[block_index] = self._blocks[block_index].decompress_records()
        cache.move_to_end(block_index)
        return cache[block_index][record_index]

    def compress_oldest(self) -> None:
        """Compress all but the latest few hundred records, which then must not be modified."""
        while len(self._latest) >= _MIN_UNCOMPRESSED_COUNT + _BLOCK_LENGTH:
            self._blocks.append(_Block.from_records(self._latest[:_BLOCK_LENGTH]))
            del self._latest[:_BLOCK_LENGTH]
            self._compressed_count += _BLOCK_LENGTH

    def clear(self) -> None:
        """Remove all records."""
        self._blocks.clear()
        self._cached_blocks.clear()
        self._compressed_count = 0
        self._latest.clear()
