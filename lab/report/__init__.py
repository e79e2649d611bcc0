"""What the reports of drills, sweeps and benchmarks are made of."""
