"""User-facing reports: accuracy evaluation and visualization of match results."""
