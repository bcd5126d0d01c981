"""Renders meshes and point clouds to range images."""
