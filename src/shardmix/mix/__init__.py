"""Joins settings, catalogs and the plan into one mix, with its position and saved state. No torch."""
