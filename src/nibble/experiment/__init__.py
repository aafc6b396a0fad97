"""All that knows of rigs or of the published run. Importing it needs no torch."""
