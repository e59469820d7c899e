"""The parts of `tilewright.transformers`."""
