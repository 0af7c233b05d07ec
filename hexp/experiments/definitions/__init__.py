"""The experiments, tables and claims of each paper, and of hexp's own benchmarks."""
