"""Encryption at rest: the key hierarchy, record ciphers and MACs."""
