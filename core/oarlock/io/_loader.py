"""DataLoader: batches of tensors from a dataset."""

from __future__ import annotations

import collections
import itertools
import numbers
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

import oarlock
from oarlock import Tensor
from oarlock.extension.ops import require_choice
from oarlock.extension.programs import eager_mode
from oarlock.extension.training import refuse_real_paddle
from oarlock.io._datasets import IterableDataset, TensorDataset
from oarlock.io._samplers import BatchSampler, in_batches

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence

_END = object()
_current = threading.local()


class WorkerInfo(NamedTuple):
    id: int
    num_workers: int
    dataset: Any


def get_worker_info() -> WorkerInfo | None:
    """Inside a DataLoader's worker: which one it is, and how many there are."""
    return getattr(_current, "worker", None)


def default_collate_fn(batch: Sequence[Any]) -> Any:
    """Stack samples field by field. As in Paddle, Python floats become float64."""
    first = batch[0]
    if isinstance(first, Tensor | np.ndarray | np.generic | numbers.Number) and not isinstance(first, str):
        if len(shapes := {tuple(getattr(sample, "shape", ())) for sample in batch}) > 1:
            raise ValueError(f"samples of the shapes {sorted(shapes)} do not stack; pad them in a collate_fn")
        return oarlock.stack(batch) if isinstance(first, Tensor) else np.array(batch)
    if isinstance(first, str | bytes):
        return list(batch)
    if not isinstance(first, Mapping | list | tuple):
        refuse_real_paddle(first)
        raise TypeError(
            f"cannot batch a {type(first).__name__}; return arrays or numbers, or give a collate_fn"
        )
    if any(len(sample) != len(first) for sample in batch):
        raise ValueError("the samples have different numbers of fields; pad them in a collate_fn")
    if isinstance(first, Mapping):
        return {key: default_collate_fn([sample[key] for sample in batch]) for key in first}
    return [default_collate_fn(field) for field in zip(*batch, strict=True)]


def _as_tensors(item: Any, place: Any) -> Any:
    if isinstance(item, np.ndarray) and item.dtype.kind not in "OSU":
        return oarlock.to_tensor(item, place=place)
    if isinstance(item, oarlock.Tensor):
        return item.to(place or oarlock.get_device())
    if isinstance(item, Mapping):
        return {key: _as_tensors(part, place) for key, part in item.items()}
    return [_as_tensors(part, place) for part in item] if isinstance(item, list | tuple) else item


class DataLoader:
    """Batches of `dataset`, in the order of its sampler however many workers there are.

    Args:
        dataset: A `Dataset`, or anything else with `__getitem__` and `__len__`; or an `IterableDataset`.
        feed_list: The feeds that the fields are for, if not `return_list`.
        places: Where the tensors are made; one place.
        return_list: If false, each batch is a feed for `Executor.run`.
        batch_sampler: Gives each batch's positions, in place of the next three.
        batch_size: With `None`, samples come one by one.
        shuffle: Whether each pass has a new random order.
        drop_last: Whether a short last batch is left out.
        collate_fn: Makes a batch from a list of samples.
        num_workers: Threads that read ahead. With 0, each batch is read when it is asked for.
        use_buffer_reader: If false, workers do not read ahead.
        prefetch_factor: The batches that each worker keeps ready.
        use_shared_memory: Threads share memory either way.
        timeout: The seconds to wait for a worker's batch; without end if 0.
        worker_init_fn: Called with its number in each worker, at the start of a pass.
        persistent_workers: Must be false.
    """

    def __init__(
        self,
        dataset: Any,
        feed_list: Sequence[Tensor] | None = None,
        places: Any = None,
        return_list: bool = True,
        batch_sampler: Any = None,
        batch_size: int | None = 1,
        shuffle: bool = False,
        drop_last: bool = False,
        collate_fn: Callable[[Any], Any] | None = None,
        num_workers: int = 0,
        use_buffer_reader: bool = True,
        *,
        prefetch_factor: int = 2,
        use_shared_memory: bool = True,
        timeout: float = 0,
        worker_init_fn: Callable[[int], object] | None = None,
        persistent_workers: bool = False,
    ) -> None:
        require_choice("persistent_workers", persistent_workers, False)
        refuse_real_paddle(dataset, kinds=("IterableDataset",))
        self._streams = isinstance(dataset, IterableDataset)
        if self._streams and (shuffle or batch_sampler is not None):
            raise ValueError("an IterableDataset sets its own order; leave out shuffle and batch_sampler")
        if batch_sampler is not None and (batch_size != 1 or shuffle or drop_last):
            raise ValueError("a batch_sampler decides batch_size, shuffle and drop_last; leave those out")
        if not (return_list or feed_list):
            raise ValueError("return_list=False needs a feed_list, to name the fields")
        if num_workers < 0 or prefetch_factor < 1 or (batch_size is not None and batch_size < 1):
            raise ValueError("batch_size and prefetch_factor must be positive, and num_workers not negative")
        if isinstance(places, list | tuple) and len(places) != 1:
            raise ValueError(f"a DataLoader serves one place, but got {len(places)}")
        if batch_sampler is None and not self._streams:
            batch_sampler = BatchSampler(dataset, None, shuffle, batch_size or 1, drop_last)
        self.dataset, self.batch_sampler, self.collate_fn = dataset, batch_sampler, collate_fn
        self.batch_size, self.drop_last, self.num_workers = batch_size, drop_last, num_workers
        self._place = places[0] if isinstance(places, list | tuple) else places
        self._names = None if return_list else [feed.name for feed in feed_list or ()]
        self._ahead = num_workers * prefetch_factor if use_buffer_reader else 0
        self._timeout, self._worker_init_fn = timeout or None, worker_init_fn

    def __len__(self) -> int:
        if self._streams:
            raise TypeError("a DataLoader over an IterableDataset has no length")
        return len(self.batch_sampler)

    def __iter__(self) -> Iterator[Any]:
        batches = self._from_workers() if self.num_workers else self._read(self.batch_sampler)
        while (batch := _next(batches)) is not _END:
            if self._names is None:
                yield batch
            else:  # a list, since Paddle has one feed for each place
                yield [dict(zip(self._names, batch if isinstance(batch, list) else [batch], strict=True))]

    __call__ = __iter__

    def _read(self, positions: Any) -> Iterator[Any]:
        if self._streams:
            yield from map(self._collated, in_batches(self.dataset, self.batch_size or 1, self.drop_last))
        elif type(self.dataset) is TensorDataset and self.collate_fn is None and self.batch_size is not None:
            yield from (_as_tensors(self.dataset[np.asarray(rows)], self._place) for rows in positions)
        else:
            yield from (self._collated([self.dataset[row] for row in rows]) for rows in positions)

    def _collated(self, samples: list[Any]) -> Any:
        if self.batch_size is None:
            return _as_tensors(self.collate_fn(samples[0]) if self.collate_fn else samples[0], self._place)
        return _as_tensors((self.collate_fn or default_collate_fn)(samples), self._place)

    def _from_workers(self) -> Iterator[Any]:
        """The workers take turns. Each has its own share of the positions, or its own pass over a stream."""
        from concurrent.futures import ThreadPoolExecutor  # slow to import, and rarely needed

        count, positions = self.num_workers, list(self.batch_sampler or ())
        pools = [ThreadPoolExecutor(1, "oarlock-loader") for _ in range(count)]
        sources = [self._as_worker(number, positions[number::count]) for number in range(count)]
        turns, finished = itertools.cycle(range(count)), set[int]()
        waiting: collections.deque[Any] = collections.deque()
        try:
            while len(finished) < count:
                while len(waiting) <= self._ahead:
                    number = next(turns)
                    waiting.append((number, pools[number].submit(_next, sources[number])))
                number, result = waiting.popleft()
                if (batch := result.result(self._timeout)) is _END:
                    finished.add(number)
                else:
                    yield batch
        finally:
            for pool in pools:
                pool.shutdown(wait=False, cancel_futures=True)

    def _as_worker(self, number: int, positions: Any) -> Iterator[Any]:
        _current.worker = WorkerInfo(number, self.num_workers, self.dataset)
        if self._worker_init_fn is not None:
            self._worker_init_fn(number)
        yield from self._read(positions)


def _next(batches: Iterator[Any]) -> Any:
    with eager_mode():  # reading data is never part of a Program
        return next(batches, _END)
