"""`diff`: what changed between two stored runs."""
