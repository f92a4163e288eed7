"""TFRecord files: any `Example` in order, and BERT's pre-training examples in any order."""

from forerun.formats.tfrecord.dataset import PretrainingRecords
from forerun.formats.tfrecord.example import encode_records, read_examples
from forerun.formats.tfrecord.framing import is_tfrecord, record_writer

__all__ = ["PretrainingRecords", "encode_records", "is_tfrecord", "read_examples", "record_writer"]
