"""Predicting a job's time and memory under many configurations, and ranking them."""
