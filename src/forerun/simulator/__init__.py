"""Workloads, schedules, collectives, networks and the event engine.

The readers give a `Model`, a schedule makes it a `Workload`, and `run` simulates that on any
`CostModel`: ASTRA-sim's `NetworkCosts`, SimAI's `BusCosts` or your own.
"""

from forerun.simulator.algorithms import Algorithm
from forerun.simulator.bus_costs import BusBandwidths, BusCosts, Overlap, sum_up
from forerun.simulator.costs import Chunks, CostModel, Link, Phase
from forerun.simulator.engine import DeadlockError, run
from forerun.simulator.model import Layer, Model, Parallelism, Step
from forerun.simulator.network import Dimension, Network
from forerun.simulator.network_costs import NetworkCosts, System
from forerun.simulator.readers.cluster_files import read_busbw, read_network, read_system
from forerun.simulator.readers.workload_file import read_model
from forerun.simulator.results import Result, Span
from forerun.simulator.schedules import build_workload
from forerun.simulator.workload import (
    Collective,
    Compute,
    Group,
    Idle,
    Issue,
    RankClass,
    Receive,
    Send,
    Wait,
    Workload,
)

__all__ = [
    "Algorithm",
    "BusBandwidths",
    "BusCosts",
    "Chunks",
    "Collective",
    "Compute",
    "CostModel",
    "DeadlockError",
    "Dimension",
    "Group",
    "Idle",
    "Issue",
    "Layer",
    "Link",
    "Model",
    "Network",
    "NetworkCosts",
    "Overlap",
    "Parallelism",
    "Phase",
    "RankClass",
    "Receive",
    "Result",
    "Send",
    "Span",
    "Step",
    "System",
    "Wait",
    "Workload",
    "build_workload",
    "read_busbw",
    "read_model",
    "read_network",
    "read_system",
    "run",
    "sum_up",
]
