"""Overload drills: each arm of a scenario is staged, loaded, watched and scored."""
