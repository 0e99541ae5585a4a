"""Ranks the algorithms' candidates for a problem, and explains the choice."""
