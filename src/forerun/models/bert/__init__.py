"""BERT (arXiv 1810.04805), and RoBERTa and XLM-R, which differ from it in details."""
