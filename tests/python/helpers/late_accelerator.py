"""A stand-in for a GPU: it takes main memory for the device's, and copies as late as it may."""

import ctypes
import threading

from zerod._base.device import CPU, Accelerator
from zerod._client import connection

FACTORY = connection, "_accelerator_of"


class _Stream:
    def record_event(self):
        return self

    def query(self):
        return True

    def synchronize(self):
        pass


class LateAccelerator(Accelerator):
    """Its events end at the second query, and only then are their copies made."""

    def __init__(self):
        self.device, self.dlpack_device = CPU, (1, 0)
        self.cuda_ordinal, self.uuid, self.pci_address = None, "", ""
        self.stream = _Stream()
        self.pinned = {}
        self.marks = []  # The stream of each.
        self.copies = 0
        self.failure = None
        self.is_computed = threading.Event()
        self.is_computed.set()
        self.is_idle = threading.Event()  # On all its streams.
        self.is_idle.set()
        self._side_streams = [_Stream(), _Stream()]

    def current_stream(self):
        return self.stream

    def set_stream(self, stream):
        if stream not in self._side_streams:
            self.stream = stream

    def switch_stream(self):
        self.stream = _Stream()

    def adopt(self, tensors):
        pass

    def mark(self):
        self.marks.append(self.stream)
        return _late(self.is_computed.is_set)

    def start_copies(self, to_device, pairs):
        assert threading.current_thread() is not threading.main_thread()
        if self.failure is not None:
            raise self.failure
        self.copies += len(pairs)
        return _late(lambda: Accelerator.start_copies(self, to_device, pairs)())

    def pinning(self, address, size):
        def pin():
            self.pinned[address] = size
            return 0

        def unpin():
            assert self.is_idle.wait(60)
            ctypes.string_at(address + size - 1, 1)  # It must still be mapped.
            del self.pinned[address]

        return pin, unpin


def _late(end):
    answers = iter([False])
    return lambda: next(answers, True) and end()


def install(_):
    """For the engines that a trainer process makes from now on."""
    setattr(*FACTORY, lambda _: LateAccelerator())
