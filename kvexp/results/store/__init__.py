"""Answers, scores and grids, in one SQLite file."""
