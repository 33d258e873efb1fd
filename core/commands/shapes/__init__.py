"""`shapes`: what each path does when shapes change."""
