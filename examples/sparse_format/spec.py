from opsmith.spec import Spec

spec = Spec.like("spmm")
