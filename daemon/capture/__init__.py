"""Frame acquisition, user guidance and capture quality monitoring."""
