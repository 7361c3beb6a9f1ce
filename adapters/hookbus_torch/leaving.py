"""Tells `break` from an exception, which a generator is not told when its loop is left."""

import dis
import inspect

_DELIBERATE = ("POP_TOP", "POP_ITER", "FOR_ITER", "END_FOR")
"""What a frame is running as it drops an iterator at `break`, `return` or the end of a `zip`."""


def is_deliberate() -> bool:
    """Say whether the loop over the generator that is now being closed was left on purpose.

    During an exception, the loop's frame still stands at the instruction that raised it.
    """
    frame, seen_generator = inspect.currentframe(), False
    while frame is not None:
        # Wrappers such as tqdm put generators and finalisers of their own in between.
        if frame.f_code.co_flags & inspect.CO_GENERATOR:
            seen_generator = True
        elif seen_generator and frame.f_code.co_name != "__del__":
            return dis.opname[frame.f_code.co_code[frame.f_lasti]] in _DELIBERATE
        frame = frame.f_back
    return False
