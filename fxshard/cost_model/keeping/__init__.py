"""The costs of weights that are not kept plainly, and of activations that wait on the host."""
