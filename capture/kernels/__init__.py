"""Readers that turn what each compiler made into the one kernel record."""
