"""Saving an exchange's state, merging the ranks' parts, and loading either form."""
