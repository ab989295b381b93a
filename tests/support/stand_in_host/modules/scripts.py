class ScriptRunner:
    scripts = ()

    def before_process(self, p):
        getattr(p, "before_process", lambda: None)()

    def ordered_scripts(self, method_name):
        return self.scripts

    def run(self, p, *args):
        return p.script()
