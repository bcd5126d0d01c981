"""Command-line interface. Commands import their dependencies lazily, for fast start-up."""
