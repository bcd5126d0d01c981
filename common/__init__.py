"""General utilities. This package imports nothing else of the project."""
