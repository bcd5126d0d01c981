"""Geometry kernels: rigid transforms, the cylindrical map, block statistics, filters and ICP."""
