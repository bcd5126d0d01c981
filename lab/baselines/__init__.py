"""Baseline methods from two papers, used only by `evaluate`.

docs/concepts/baseline-methods.md describes how the papers are interpreted.
"""
