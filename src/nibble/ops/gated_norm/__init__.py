"""A recurrent layer's result: each head normed, and then gated."""
