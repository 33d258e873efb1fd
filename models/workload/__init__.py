"""From a model's name to a module and inputs that are the same in every worker."""
