"""Click logs: from TSV, CSV or Parquet to memory-mapped arrays."""
