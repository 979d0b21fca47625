from opsmith.spec import Case, Spec, tensor

spec = Spec(lambda x: 2 * x, [Case(x=tensor(n)) for n in (0, 64, 1003, 4096, 77, 8)])
