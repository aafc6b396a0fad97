"""The trial of a sighted Mario: his policy beside players who cannot see, with nes-py as referee."""
