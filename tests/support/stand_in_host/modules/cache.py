import threading

sections = {}


class Section(dict):
    """Like diskcache's, which keeps a connection for each thread until that thread closes it."""

    def __init__(self):
        self.connected = set()

    def get(self, *args):
        self.connected.add(threading.current_thread())
        return super().get(*args)

    def __setitem__(self, key, value):
        self.connected.add(threading.current_thread())
        super().__setitem__(key, value)

    def close(self):
        self.connected.discard(threading.current_thread())


def cache(section):
    return sections.setdefault(section, Section())


def dump_cache():
    pass
