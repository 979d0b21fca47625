"""What an operator means, and the cases to try it on. A spec file defines `spec`:

spec = Spec(
    reference=lambda x, y: torch.relu(x + y),
    cases=[Case(x=tensor(n), y=tensor(n).offset(1)) for n in (0, 1, 255, 257, 100_000)],
    dtypes=[torch.float32],
)

A file for several operators names each Spec after its operator instead.
"""

from opsmith._spec.case import Built, Case, SameAs, sparse, tensor
from opsmith._spec.case import _Sparse as _Sparse
from opsmith._spec.discovery import ErrorScale, Spec, Variant
from opsmith._spec.operand import Operand

__all__ = ["Built", "Case", "ErrorScale", "Operand", "SameAs", "Spec", "Variant", "sparse", "tensor"]
