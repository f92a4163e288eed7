"""The path under which the first release documented `simulate`."""

from forerun.commands.simulate import simulate, sweep

__all__ = ["simulate", "sweep"]
