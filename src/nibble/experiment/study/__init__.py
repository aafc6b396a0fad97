"""Verdicts, figures and pages, as functions of the files that a rig's runs leave behind."""
