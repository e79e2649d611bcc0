"""One arm of a scenario, from starting its fleet to the last reply."""
