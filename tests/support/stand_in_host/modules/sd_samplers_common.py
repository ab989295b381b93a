ORIGINAL_CHECKPOINT = None  # Neo's.


class Sampler:
    def callback_state(self, d):
        pass

    def launch_sampling(self, steps, func):
        return func()


def sample(p):
    """A test passes what happens while the job prepares, and while it samples."""
    sampler = Sampler()

    def steps():
        sampler.callback_state({})
        getattr(p, "while_sampling", lambda: None)()

    getattr(p, "while_preparing", lambda: None)()
    sampler.launch_sampling(1, steps)
