"""A call's life: which call an attempt belongs to, its execution, and its output."""
