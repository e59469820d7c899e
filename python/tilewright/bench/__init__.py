"""The benchmarks behind `tilewright bench`. Nothing here is public."""
