"""Merging of two copies of a gallery, for a restore or a resync."""
