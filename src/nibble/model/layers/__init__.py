"""The modules that a model is built from."""
