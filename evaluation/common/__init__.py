"""What the experiments share: their data, their sweeps and their reports."""
