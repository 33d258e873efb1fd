"""Makes cases, schedules their workers, and puts rows together from what passes return."""
