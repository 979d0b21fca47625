"""Named groups of calls, without their data. `bench` and `tune` take them; recording writes them."""

from opsmith._workloads.entry import Entry, Operand, Option, SparseOperand, Workloads, select
from opsmith._workloads.file import read, write

__all__ = ["Entry", "Operand", "Option", "SparseOperand", "Workloads", "read", "select", "write"]
