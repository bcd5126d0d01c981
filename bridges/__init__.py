"""Subscribers that forward decisions to other systems."""
