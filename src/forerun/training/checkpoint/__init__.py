"""Writing, checking, replicating and recovering checkpoints."""
