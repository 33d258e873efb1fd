"""`export`: the files to ship."""
