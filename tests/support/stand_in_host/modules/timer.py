class Timer:
    def record(self, category):
        pass
