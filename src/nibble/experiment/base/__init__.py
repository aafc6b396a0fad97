"""The small GLM-5.2 that a rig trains when it names no model."""
