"""Self-contained HTML pages, and the parts that they are made of."""
