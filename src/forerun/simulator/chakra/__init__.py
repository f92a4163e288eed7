"""Chakra execution traces, ASTRA-sim 2's workloads: a graph of operations for each rank."""
