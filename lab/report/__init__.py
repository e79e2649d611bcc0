"""From records to figures, and from figures to tables and plots."""
