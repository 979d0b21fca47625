"""This package implements `opsmith.spec`: operands, cases, specs, and cases as text."""
