"""Detection matching and metric computation, without MMDetection."""
