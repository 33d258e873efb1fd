"""The plain data that both processes share, and that a stored run holds."""
