"""Joins settings, catalogs and the plan into a mixture, a position in it, and saved states."""
