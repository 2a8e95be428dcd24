"""Joins settings, catalogs and the plan: the resolved subsets and shares, the cursor, and saved states. No torch."""
