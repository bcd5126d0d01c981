"""A subscriber that emulates an OSDP card reader. It imports neither numpy nor the store."""
