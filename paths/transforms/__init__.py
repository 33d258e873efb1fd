"""What `tune` does to a model before any path sees it."""
