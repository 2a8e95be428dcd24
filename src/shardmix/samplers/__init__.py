"""Samplers for map-style datasets, which order samples by the same planner as the streams."""
