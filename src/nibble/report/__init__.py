"""Verdicts, figures and pages, as functions of the files that runs leave behind."""
