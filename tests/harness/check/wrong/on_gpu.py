from opsmith.spec import Case, Spec, tensor

spec = Spec(lambda x: x + x, [Case(x=tensor(n)) for n in (256, 1003)])
