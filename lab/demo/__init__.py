"""The demo's simulated camera and sample site data."""
