"""Local fleets, overload drills and capacity sweeps."""
