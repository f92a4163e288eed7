"""The launcher starts a job's workers on this node, monitors them and restarts them."""
