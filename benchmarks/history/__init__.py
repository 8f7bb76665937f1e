"""Runs the asv suite over commits: the dashboard, the regression check, and records from other machines."""
