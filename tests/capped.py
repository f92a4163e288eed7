"""Reading under a cap on memory and processor time. Call these in a process that may die."""

import resource

import psutil
from readers import READERS
from samples import write_vocabulary

from forerun import UserError
from forerun.cluster.slurm_lists import expand_nodes, expand_tasks
from forerun.data.corpus.blocks import read_blocks
from forerun.data.corpus.sources import find_sources
from forerun.data.corpus.vocabulary import load_vocabulary
from forerun.formats.tf_checkpoint import find_checkpoint
from forerun.formats.tf_checkpoint.table import read_table
from forerun.formats.tfrecord import PretrainingRecords
from forerun.settings.corpus import ReadingSettings

SECONDS = 30  # many times what is needed: this is to catch a hang, and measures no speed
OTHER_READERS = {
    "nodes": lambda path: expand_nodes(path.read_text()),
    "tasks": lambda path: expand_tasks(path.read_text()),
    "model.index": read_table,
    "a.tfrecord": lambda path: PretrainingRecords([path], path.parent),
    "many.tfrecord": lambda path: PretrainingRecords([path] * 1_000_001, path.parent),
    "tokenizer_config.json": lambda path: load_vocabulary(
        write_vocabulary(path.with_name("vocab.txt"))
    ),
    "checkpoint": lambda path: find_checkpoint(path.parent),
}


def cap(megabytes):
    """Both beyond what the process has used so far."""
    process = psutil.Process()
    for kind, amount in [
        (resource.RLIMIT_DATA, process.memory_info().data + (megabytes << 20)),
        (resource.RLIMIT_CPU, int(sum(process.cpu_times()[:2])) + SECONDS),
    ]:
        resource.setrlimit(kind, (amount, resource.getrlimit(kind)[1]))


def refusal(path, megabytes):
    cap(megabytes)
    try:
        (OTHER_READERS.get(path.name) or READERS[path.name].read)(path)
    except (UserError, ValueError) as error:
        return str(error)
    return "it was read"


def characters_in_corpus(path, megabytes):
    cap(megabytes)
    (source,) = find_sources([str(path)])
    return sum(block.characters for block in read_blocks(source, ReadingSettings()))
