"""`--ranks`: one model split over several processes or devices."""
