"""Results for people: summaries, tables, plots and timelines."""
