"""Runs the asv suite over commits: the dashboard, the regression check, and records from other machines."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


class Refusal(Exception):
    """The command cannot do as it was asked. The message is for its user."""
