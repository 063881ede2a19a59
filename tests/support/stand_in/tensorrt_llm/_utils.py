import pickle
import threading
from typing import NamedTuple

rank = threading.local()


class Communicator(NamedTuple):
    rank: int
    inboxes: list

    def bcast(self, value, root):
        if self.rank == root:
            for inbox in self.inboxes:
                inbox.put(pickle.dumps(value))
        return pickle.loads(self.inboxes[self.rank].get())


def mpi_comm():
    return rank.communicator


def mpi_rank():
    return mpi_comm().rank
