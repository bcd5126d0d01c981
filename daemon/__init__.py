"""The daemon of one checkpoint: configuration, capture, decisions, events and control."""
