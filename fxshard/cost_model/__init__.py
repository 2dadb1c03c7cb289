"""Forecasts a layout's memory, traffic and time. `model.py` is the entry point, and lists the steps."""
