"""Face detection: locates faces in a scan, fits the shape model and checks quality."""
