import torch

from opsmith.spec import Spec

spec = Spec.like("matmul", dtypes=[torch.bfloat16])
