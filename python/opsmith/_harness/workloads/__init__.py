"""Named groups of calls, without their data. `bench` and `tune` take them; the engine records them."""

from opsmith._harness.workloads.entry import Entry, Operand, Option, SparseOperand, Workloads, select
from opsmith._harness.workloads.file import read

__all__ = ["Entry", "Operand", "Option", "SparseOperand", "Workloads", "read", "select"]
