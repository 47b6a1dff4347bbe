"""Collectives, and how the ranks agree that all of them can go on."""
