"""Click logs in Parquet."""

from collections.abc import Iterator, Sequence
from functools import partial
from operator import add
from pathlib import Path

import pyarrow as pa

from forerun.data.clicks.block import Block
from forerun.data.corpus.records import open_parquet

_BLOCK_CELLS = 1 << 19


class ParquetLog:
    header_line: int | None = None

    def __init__(self, path: Path) -> None:
        self.path = path
        with open_parquet(path) as file:
            self.names: list[str] = file.schema_arrow.names

    def blocks(self, names: Sequence[str], *, keep_empty_rows: bool = False) -> Iterator[Block]:
        """Parquet has no rows that are empty by accident, so all are kept."""
        size, done = self.path.stat().st_size, 0
        with open_parquet(self.path) as file:
            for batch in file.iter_batches(_BLOCK_CELLS // len(names), columns=list(names)):
                place, done = partial(add, done + 1), done + len(batch)
                if len(batch):
                    read = size * done // file.metadata.num_rows
                    yield Block(self.path, pa.table(batch), place, has_lines=False, bytes_read=read)
