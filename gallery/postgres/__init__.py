"""PostgreSQL backend: the gallery that a site's doors share, and their sync protocol."""
