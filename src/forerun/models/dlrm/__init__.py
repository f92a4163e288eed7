"""The DLRM (arXiv 1906.00091) and its files."""
