from pathlib import Path

from opsmith.spec import Case, Spec, Variant, tensor


def variant(name, microseconds, error=0):
    source = Path(__file__).parent / "extended/variant.cpp"
    return Variant(name, source, {"MICROSECONDS": microseconds, "ERROR": error})


BY_LENGTH = {
    1: [variant("extra.slow", 12_000)],
    2: [variant("extra.slow", 12_000), variant("extra.quick", 0), variant("other", 1500)],
    3: [variant("extra.wrong", 0, error=1), variant("extra.broken", "+"), variant("other", 1500)],
}

spec = Spec(lambda x: 2 * x, [Case(x=tensor(2))], extended=lambda x: BY_LENGTH[len(x)])
