"""Comparators that score a probe against a template: surface, appearance and embedding."""
