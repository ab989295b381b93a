def display(e, task, *, full_traceback=False):
    pass
