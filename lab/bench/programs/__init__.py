"""Programs that a benchmark starts as processes. The lab never imports them."""
