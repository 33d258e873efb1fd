"""`breaks` and `check`: tracing models, and holding them to a baseline."""
