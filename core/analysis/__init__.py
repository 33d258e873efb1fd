"""Pure functions of rows. Reports put their results into words."""
