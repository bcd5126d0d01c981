"""Scan sources: file formats, replay and devices."""
