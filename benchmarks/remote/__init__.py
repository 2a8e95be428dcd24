"""What remote reading costs at real size, apart from its speed, which ``benchmarks.compare`` measures."""
