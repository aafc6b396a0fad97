"""Rollouts from an SGLang server."""
