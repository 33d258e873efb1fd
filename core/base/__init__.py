"""What both processes share: records, cases, notices, errors and statistics."""
