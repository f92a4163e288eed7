"""From a token store to masked, packed batches that depend on a cursor alone."""
