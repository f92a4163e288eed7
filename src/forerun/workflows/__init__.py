"""The path under which the first release documented `simulate`."""
