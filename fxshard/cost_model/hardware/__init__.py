"""The memory and the speeds of GPUs: built in, read from a file, or measured."""
