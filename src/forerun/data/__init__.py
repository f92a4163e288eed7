"""Users' files as arrays and batches. Nothing here imports torch."""
