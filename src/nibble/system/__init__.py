"""What any program needs of its machine: files, text, processes, progress, seeds and provenance."""
