"""Distillation: a student learns what a teacher would say."""
