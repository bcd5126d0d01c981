"""Joining a door to a site, and the worker that keeps its replica in sync."""
