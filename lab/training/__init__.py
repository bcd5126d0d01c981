"""Training of the bundled model parameters on synthetic subjects."""
