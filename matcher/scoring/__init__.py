"""Score table, score calibration, decision thresholds and the cascade."""
