"""Images of scans, detections and match decisions."""
