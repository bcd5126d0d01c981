"""The live state of each door, derived only from its events."""
