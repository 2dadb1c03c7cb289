"""Splits every model type of the installed transformers, and writes the table in docs/models.md."""
