"""The engine as Python sees it, with the modes, arrays and files that every other layer uses."""
