"""Changes what another library's code finds in an object, for the length of one call."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def replacing(owner: object, **attributes: object) -> Iterator[None]:
    """A method is hidden by an attribute of the object, which is deleted afterwards."""
    with ExitStack() as undo:
        for name, value in attributes.items():
            if name in vars(owner):
                undo.callback(setattr, owner, name, getattr(owner, name))
            else:
                undo.callback(delattr, owner, name)
            setattr(owner, name, value)
        yield
