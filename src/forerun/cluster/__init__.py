"""Cluster discovery reads from the environment which processes make up a job, and where."""
