"""What stands behind `opsmith.spec`: operands, finding a spec, and reading a case from text."""
