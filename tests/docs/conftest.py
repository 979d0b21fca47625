import sys
from pathlib import Path

# The helpers are imported by name, here and in the processes that run the examples.
sys.path.append(str(Path(__file__).parent))
sys.path.append(str(Path(__file__).parents[2] / "scripts"))
