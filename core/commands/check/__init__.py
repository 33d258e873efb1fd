"""`check`, and the same gate as pytest assertions."""
