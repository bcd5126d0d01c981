"""Face matching: arrays in, scores out. It uses no sockets, database or clock."""
