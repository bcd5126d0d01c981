"""Host integration: systemd, file locations, logging and model files."""
