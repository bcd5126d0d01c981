"""The daemon's events: message types, endpoints, publishing and metrics."""
