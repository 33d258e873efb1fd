"""`shapes`: one sequence of calls through each path's ways of meeting new shapes."""
