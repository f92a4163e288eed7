"""Where a metric's ranking comes from: a user's function, the analyzer's files, or the tokens."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import xxhash

from forerun.data.curriculum.metrics import BUILT_IN, LENGTH, Measurer
from forerun.data.curriculum.ranking import Ranking, index_tables, read_ranking
from forerun.files.checksums import file_digest
from forerun.files.errors import UserError, suggestion
from forerun.formats.indexed_rows import table_files
from forerun.settings.data_efficiency import METRICS_PATH, Metric
from forerun.settings.functions import Function

logger = logging.getLogger(__name__)

Build = Callable[[], Ranking]
_EXAMPLES_PROBED = 256


@dataclass(frozen=True)
class Difficulties:
    measurer: Measurer
    functions: Mapping[str, Function]
    cache: Callable[[str, Build], Ranking] = lambda source, build: build()
    """Gives the ranking that it has from this source, and otherwise builds it."""
    sources: dict[str, str] = field(default_factory=dict)
    """For each metric, a name that differs if its ranking does. It is found when first needed."""

    def by_length(self) -> Ranking:
        return self.cache(LENGTH, partial(self.measurer.built_in, LENGTH))

    def ranking(self, name: str, metric: Metric) -> Ranking:
        if name not in self.sources:
            self.sources[name] = self._source(name, metric)
        return self.cache(self.sources[name], partial(self._build, name, metric))

    def _source(self, name: str, metric: Metric) -> str:
        if name in self.functions:  # it is known again by what it says of a few examples
            probes = np.arange(0, self.measurer.count, -(-self.measurer.count // _EXAMPLES_PROBED))
            values = self.measurer.with_function(name, self.functions[name], probes)
            return f"function-{xxhash.xxh3_64_hexdigest(name.encode() + values.tobytes())}"
        if tables := index_tables(metric):
            logger.info("The metric %s is read from %s.", name, tables[0])
            files = [path for table in tables for path in table_files(table) if path.is_file()]
            return f"index-{xxhash.xxh3_64_hexdigest(''.join(map(file_digest, files)).encode())}"
        if name not in BUILT_IN:
            raise UserError(
                f"{METRICS_PATH}.{name}: has no index files, and is not built in"
                f"{suggestion(name, BUILT_IN) or '.'} "
                f"For your own, give --metric_functions {name}=FILE.py:FUNCTION"
            )
        missing = metric.index_to_sample_path
        logger.info(
            "The metric %s is computed from the examples%s.",
            *(name, f", as there is no {missing}.idx" if missing else ""),
        )
        return BUILT_IN[name]

    def _build(self, name: str, metric: Metric) -> Ranking:
        if self.sources[name] == BUILT_IN.get(name):
            return self.measurer.built_in(self.sources[name])
        if name in self.functions:
            everything = np.arange(self.measurer.count)
            return Ranking.by(self.measurer.with_function(name, self.functions[name], everything))
        return read_ranking(index_tables(metric), self.measurer.count)
