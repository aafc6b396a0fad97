"""The SFT loop, the RL loop, their objectives and their saved state."""
