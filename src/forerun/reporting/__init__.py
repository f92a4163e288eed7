"""Results for people: summaries, pages, plots, timelines and trackers."""
