"""TensorFlow 1 checkpoints, and the BERT weights in them."""

from forerun.formats.tf_checkpoint.bert import BertWeights, read_bert_weights
from forerun.formats.tf_checkpoint.bundle import TFCheckpoint
from forerun.formats.tf_checkpoint.locate import find_checkpoint

__all__ = ["BertWeights", "TFCheckpoint", "find_checkpoint", "read_bert_weights"]
