"""Biometric templates: storage format, probe alignment, face crops and surface fusion."""
