"""Curricula and token dropping: their schedules, and how difficult an example is."""
