"""Pre-training an encoder on masked tokens."""
