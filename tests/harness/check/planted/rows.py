from torch.nn import functional as F

from opsmith.spec import Case, Spec, tensor

CASES = [Case(x=tensor(*shape)) for shape in ((8, 64), (12, 128), (4, 256))]
DTYPES = ["float32", "float16"]

planted_softmax = Spec(lambda x: x.softmax(-1), CASES, DTYPES)
planted_log_softmax = Spec(lambda x: x.log_softmax(-1), CASES, DTYPES)
planted_layer_norm = Spec(lambda x: F.layer_norm(x, x.shape[-1:]), CASES, DTYPES)
planted_rms_norm = Spec(lambda x: F.rms_norm(x, x.shape[-1:], eps=1e-5), CASES, DTYPES)
planted_add = Spec(
    lambda x, y: x + y,
    [Case(x=tensor(n, 5, 64), y=tensor(m, 5, 64)) for n, m in ((8, 8), (3, 3), (4, 1))],
    DTYPES,
)
