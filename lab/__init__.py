"""Offline tools: the scan simulator, model training, baseline methods and the demo."""
