"""What tar shards and Parquet files share: they are numbered by counts, and read when needed."""

import abc
import collections
import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence

from jaxmem.data.order import Blocks, CountedWhenReached
from jaxmem.data.shards import counts
from jaxmem.data.source import BadRecord, Example, Source, attempt
from jaxmem.data.splits import Request
from jaxmem.data.storage import files
from jaxmem.data.storage.files import File
from jaxmem.data.storage.spool import Convert, Spool
from jaxmem.errors import UserError

Reader = Callable[[int], Example]


class Sharded(Source):
    """Gives each shard as many places in an epoch as its count says.

    Where a count is wrong, the shard's records take those places in rotation: each epoch goes on
    where the last left off. A read must then know the epoch, so `record_at` returns
    `lap * len(self) + index`, with the epoch as the lap. Shards that are counted when they are
    reached need no rotation, and use laps to reach the records beyond their expected number.
    """

    reads_in_bulk = True
    blocks: Blocks

    def __init__(
        self,
        paths: Sequence[str],
        data: Request,
        convert: Convert | None = None,
        has_footers: bool = False,
    ) -> None:
        self._files = File.all_at(paths)
        self.remote = any(map(files.is_remote, paths))
        self._spool = Spool(self._files, convert)
        self._warned = False
        counted = counts.of_shards(self._files, data, self._count, has_footers)
        for file in self._files:
            if not file.size:
                raise UserError(f"{file.path} is empty. Copy it again, or leave it out.")
        self._number(counted, data)

    @property
    def is_counted(self) -> bool:
        """Whether every shard's number of records is certain."""
        return self._slack is None

    def _count_all(self, data: Request) -> None:
        sizes = counts.each(self._count, range(len(self._files)), self.remote)
        self._number(counts.Counts(sizes), data)

    def _number(self, counted: counts.Counts, data: Request) -> None:
        self._slack = counted.slack
        self.blocks = Blocks(counted.sizes, bool(data.resample))
        self._as_reached = CountedWhenReached(counted.sizes) if counted.when_reached else None
        self.locality = self._as_reached.locality if self._as_reached else self.blocks.locality

    @abc.abstractmethod
    def _count(self, shard: int) -> int:
        """Returns how many records the shard really has."""

    @abc.abstractmethod
    def _reader(self, shard: int) -> contextlib.AbstractContextManager[Reader]:
        """Opens the shard, and gives a function from a record's place in it to the example."""

    @abc.abstractmethod
    def _name(self, shard: int, place: int) -> str:
        """Names a record within its shard."""

    def __len__(self) -> int:
        return len(self.blocks)

    def __getitem__(self, index: int) -> Example:
        [example] = self.read([index])
        if isinstance(example, BadRecord):
            raise example
        return example

    def read(self, indices: Sequence[int]) -> list[Example | BadRecord]:
        wanted = collections.defaultdict(list)
        for row, index in enumerate(indices):
            wanted[self._shard(index)].append(row)
        if self.remote and len(wanted) > 1:
            for shard in wanted:
                self._spool.expect(self._files[shard])
        examples: dict[int, Example | BadRecord] = {}
        for shard, rows in wanted.items():
            holder, places = self._places(shard, [indices[row] for row in rows])
            with self._reader(holder) as read:
                examples |= {row: attempt(read, x) for row, x in zip(rows, places, strict=True)}
        return [examples[row] for row in range(len(indices))]

    def expect(self, index: int) -> None:
        self._spool.expect(self._files[self._shard(index)])

    def record_at(self, seed: int, position: int, *, mixed: bool = False) -> int:
        if self._as_reached:
            shard, place = self._as_reached.locate(seed, position, self._count)
            lap, place = divmod(place, self.blocks.sizes[shard])
            return lap * len(self) + self.blocks.starts[shard] + place
        laps = 0 if self.is_counted else position - position % len(self)
        return laps + self._record_in_epoch(seed, position)

    def record_name(self, index: int) -> str:
        shard, [place] = self._places(self._shard(index), [index])
        return f"{self._files[shard].path}: {self._name(shard, place)}"

    def excerpts(self) -> Iterator[bytes]:
        # A shard that was not counted may prove damaged, and the run resumes once it is replaced.
        yield repr(self.blocks.sizes).encode()
        ends = [self._files[0], self._files[-1]]
        yield from files.excerpts(self._files if self.is_counted else ends)

    def _record_in_epoch(self, seed: int, position: int) -> int:
        return self.blocks.record_at(seed, position)

    def _shard(self, index: int) -> int:
        return self.blocks.locate(index if self.is_counted else index % len(self))[0]

    def _places(self, shard: int, indices: Sequence[int]) -> tuple[int, list[int]]:
        """Returns the shard to read, a later one if this is empty, and the records' places."""
        start = self.blocks.starts[shard]
        expected = self.blocks.sizes[shard]
        if self._slack is None:
            return shard, [range(len(self))[index] - start for index in indices]
        found = self._count(shard)
        is_off = abs(found - expected) > self._slack * expected
        if is_off and not (self._warned or self._as_reached):
            self._warned = True
            logging.getLogger(__name__).warning(
                "%s has %d examples, where %d were expected. Such a shard gives the expected "
                "number in each epoch, and all its examples come in turn. With "
                "input.data.num_examples=exact, each example comes once in every epoch.",
                self._files[shard].path,
                found,
                expected,
            )
        for later in range(shard, shard + len(self._files)):
            holder = later % len(self._files)
            found = self._count(holder)
            if found:
                laps = (divmod(index, len(self)) for index in indices)
                return holder, [(index - start + lap * expected) % found for lap, index in laps]
        raise UserError(f"The shards from {self._files[0].path} on have no examples.")
