"""Run folders and baselines."""
