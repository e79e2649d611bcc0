"""Real models. Only this package imports torch, and only `--model` other than `sim` imports it."""
