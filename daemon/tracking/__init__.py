"""Association of frames with tracks, and the claims and outcomes of their attempts."""
