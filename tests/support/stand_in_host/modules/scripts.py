class ScriptRunner:
    def before_process(self, p):
        getattr(p, "before_process", lambda: None)()

    def run(self, p, *args):
        return p.script()
