"""Fault-injection and sustained-load tests of the real daemon: `make soak`."""
